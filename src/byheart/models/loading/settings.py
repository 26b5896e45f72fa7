"""The settings of every command that runs a model."""

from byheart.validation import Settings, setting


class DeviceSettings(Settings):
    device: str = setting("auto", affects_results=False)
    """auto, cpu, mps, cuda or cuda:N."""


class LoadingSettings(DeviceSettings):
    allow_pickle: bool = setting(False, affects_results=False)
    """Load the language model's weights from pytorch_model.bin if there are no safetensors."""
    trust_remote_code: bool = setting(False, affects_results=False)
    """Run the Python code that comes with the language model."""
