"""Chats: from the forms that vendors save them in to the text that a trainer made of them."""
