import math

import pytest
import torch

from byheart.vision.settings import PairSettings
from byheart.vision.training import losses
from byheart.vision.training.trainer import untrained

A, B, C, D = torch.randn(4, 5, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def cosine(a, b):
    return float(a @ b / a.norm() / b.norm())


def test_simclr():
    views, terms = [*A, *B], []
    for i, view in enumerate(views):
        weights = [math.exp(cosine(view, other) / 0.5) for other in views]
        terms.append(-math.log(weights[(i + 5) % 10] / (sum(weights) - weights[i])))
    assert losses.simclr_loss(A, B).item() == pytest.approx(sum(terms) / 10)


def test_simsiam_with_its_stopped_gradient():
    expected = -sum(cosine(A[i], D[i]) + cosine(B[i], C[i]) for i in range(5)) / 10
    prediction, projection = A.clone().requires_grad_(), C.clone().requires_grad_()
    loss = losses.simsiam_loss((prediction, B), (projection, D))
    loss.backward()
    assert loss.item() == pytest.approx(expected) and projection.grad is None and prediction.grad.any()


def test_dino():
    centre = C.mean(0)

    def entropy(teacher, student):
        wanted, given = ((teacher - centre) / 0.04).exp(), (student / 0.1).exp()
        return -float((wanted / wanted.sum() * (given / given.sum()).log()).sum())

    expected = sum(entropy(D[i], A[i]) + entropy(C[i], B[i]) for i in range(5)) / 10
    assert losses.dino_loss((A, B), (C, D), centre).item() == pytest.approx(expected)


def test_dino_moves_its_teacher_and_centre_a_little():
    _, dino = untrained(PairSettings(method="dino", width=2), 1, 0)
    student, teacher = dino.net.layer1[0].weight, dino.teacher[0].layer1[0].weight
    before, views = teacher.clone(), torch.rand(6, 1, 32, 32)
    dino(views, None).backward()
    torch.testing.assert_close(dino.centre, 0.1 * dino.teacher(views).mean(0))
    student.data += 1
    dino.after_step(0)
    torch.testing.assert_close(teacher, before + 0.01)
    assert teacher.grad is None


def test_mae():
    hidden = torch.tensor([[1, 0, 1, 1, 0]])
    expected = sum(float((A[i] - B[i]).square().mean()) for i in (0, 2, 3)) / 3
    assert losses.mae_loss(A[None], B[None], hidden).item() == pytest.approx(expected)


def test_mae_never_sees_the_hidden_patches():
    _, mae = untrained(PairSettings(method="mae", architecture="vit-tiny", width=16, depth=1, size=8), 1, 0)
    views, visible = torch.rand(1, 1, 8, 8), torch.tensor([[1]])  # the upper right patch
    elsewhere, there = views.clone(), views.clone()
    elsewhere[..., 4:, :], elsewhere[..., :4], there[..., :4, 4:] = 0, 0, 0
    assert torch.equal(mae.reconstruct(elsewhere, visible), mae.reconstruct(views, visible))
    assert not torch.allclose(mae.reconstruct(there, visible), mae.reconstruct(views, visible))
