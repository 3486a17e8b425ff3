"""Membership from the final model alone, by LiRA: "Membership Inference Attacks From First Principles" (Carlini et al.,
2022). The plain threshold on the loss (Yeom et al., 2018) is its baseline.

Reference models are trained as the federation was, each on other candidates and reference records. A candidate's
confidence under the final model is then compared with its confidence under those that had it and those that did not.
It needs the final model, the initial one and the settings of training. We depart from the paper in training only a
few models: so the variances are pooled over records of like difficulty, and the reference models' confidences are
shifted and scaled to the final model's, on records that neither was trained on.
"""

import math

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from fedsim.attacks.inference.members.listed import joined
from fedsim.attacks.inference.members.result import Membership
from fedsim.attacks.inference.members.training import Trainer, forward_cost, losses
from fedsim.attacks.method import tunable
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.core.errors import AttackError
from fedsim.core.local_training import LocalTraining
from fedsim.core.seeds import seeded
from fedsim.core.tasks import Task
from fedsim.core.tensors import is_finite
from fedsim.core.transcript import Reference

STEP_COST = 2 * 10**7
"""The multiplications that take as long as the overhead of one step of training."""


def loss_threshold(model: nn.Module, task: Task, inputs: Tensor, labels: Tensor) -> Membership:
    """Score each candidate by minus its loss."""
    if not len(labels):
        raise AttackError("there are no candidates")
    if not all(map(is_finite, model.parameters())):
        raise AttackError("the final model's weights are not finite")
    return Membership(scores=-losses(model, task, Reference(inputs, labels)))


@tunable
class FinalModelAttack:
    """Compares each candidate's loss under the final model with that under reference models."""

    models: int = Field(default=8, ge=2, multiple_of=2)
    """The most reference models."""
    work: PositiveFloat = 2e12
    """The most multiplications in training them. Where two models take more, they are trained for fewer steps."""
    bands: int = Field(default=8, ge=1)
    """The number of groups of records, by difficulty, within which variances are pooled."""
    seed: NonNegativeInt = 0

    def run(
        self,
        model: nn.Module,
        task: Task,
        inputs: Tensor,
        labels: Tensor,
        *,
        start: nn.Module,
        training: LocalTraining,
        rows: int,
        reference: Reference | None = None,
        deadline: Deadline | None = None,
    ) -> Membership:
        """Score each candidate, or raise an `AttackError` with the reason why the attack does not apply.

        `start` is a model before training. `training` describes the whole federation as if it were one client: its
        `steps` are those of all rounds, and its `batch_size` is that of all clients in a step together. `rows` is the
        number of records that all clients hold.
        """
        plain, count = loss_threshold(model, task, inputs, labels), len(labels)
        pool = joined(Reference(inputs, labels), reference) if reference else Reference(inputs, labels)
        size, batch = max(1, min(rows, len(pool.labels) // 2)), training.batch_size or 32
        steps = training.steps or math.ceil(rows / batch) * (training.epochs or 1)
        batch = max(2, round(batch * size / rows))  # so that each record is met as often as in the federation
        weights = sum(parameter.numel() for parameter in start.parameters() if parameter.requires_grad)
        each = 3 * batch * forward_cost(start, pool.inputs[[0, -1]]) + 40 * weights + STEP_COST
        pairs = min(self.models // 2, max(1, int(self.work / (2 * steps * each))))
        taken = min(steps, max(1, int(self.work / (2 * each))))
        short = f"its budget covers {taken} of the {steps} steps of a reference model" if taken < steps else None
        confidences, inside = list[Tensor](), list[Tensor]()
        with seeded(self.seed, "reference models"):
            for pair in range(pairs):
                if pair and deadline and not deadline.left:
                    short = f"the time ran out after {2 * pair} of {2 * pairs} reference models"
                    break
                order = torch.cat([torch.randperm(count), count + torch.randperm(len(pool.labels) - count)])
                for own in (order[0 : 2 * size : 2], order[1 : 2 * size : 2]):
                    trainer = Trainer(start, task, pool.take(own), training, batch)
                    trainer.train(taken)
                    confidences.append(_confidence(losses(trainer.model, task, pool), task))
                    inside.append(torch.zeros(len(pool.labels), dtype=torch.bool).index_fill_(0, own, True))
        final = _confidence(losses(model, task, pool) if reference else -plain.scores, task)
        scores = self._ratio(final, torch.stack(confidences), torch.stack(inside), count)
        notes = (f"{len(inside)} reference models were trained, each on {size} records.",)
        return Membership(scores=scores.nan_to_num(0.0), notes=notes, cut_short=short)

    def _ratio(self, final: Tensor, confidences: Tensor, inside: Tensor, count: int) -> Tensor:
        """Return each candidate's log-likelihood ratio, from the models' `confidences`, as models × records."""
        for own, had in zip(confidences, inside, strict=True):
            strangers = ~had & (torch.arange(len(had)) >= count)
            rows = strangers if strangers.sum() >= 30 else torch.ones_like(had)
            if rows.sum() > 1:
                own.sub_(own[rows].mean()).mul_(final[rows].std() / (own[rows].std() + 1e-12)).add_(final[rows].mean())
        final, confidences, inside = final[:count], confidences[:, :count], inside[:, :count]
        outs, ins = ((confidences.masked_fill(mask, torch.nan)) for mask in (inside, ~inside))
        without, scores = outs.nanmean(0), torch.zeros_like(final)
        gaps = ins.nanmean(0) - without
        for band in without.argsort().tensor_split(min(self.bands, 1 + count // 100)):
            fallback = (final[band] - without[band]).var(correction=0) / 2
            noise_out, noise_in = (_pooled(own[:, band], fallback) for own in (outs, ins))
            usual = gaps[band].nanmean().nan_to_num(0.0)
            error = noise_in / inside[:, band].sum(0).clamp(min=1) + noise_out / (~inside[:, band]).sum(0)
            real = ((gaps[band] - usual).square().nanmean().nan_to_num(0.0) - error.mean()).clamp(min=0)
            gap = (usual + real / (real + error) * (gaps[band] - usual).nan_to_num(0.0)).clamp(
                min=0.05 * noise_out**0.5
            )
            excess, noise_in = final[band] - without[band], torch.minimum(noise_in, noise_out)
            short = excess.minimum(gap)  # beyond the members' mean the ratio goes on rising, as with equal variances
            ratio = short.square() / noise_out - (gap - short).square() / noise_in + (noise_out / noise_in).log()
            scores[band] = ratio / 2 + (excess - short) * gap / noise_out
        return scores


def _confidence(loss: Tensor, task: Task) -> Tensor:
    """Return a nearly Gaussian measure of fit. Under cross-entropy it is the logit of the label's probability."""
    loss = loss.clamp(min=1e-15)
    return (-loss - (-(-loss).expm1()).log()).clamp(min=-100) if task.softmax else -(loss + 0.01 * loss.median()).log()


def _pooled(values: Tensor, fallback: Tensor) -> Tensor:
    """Return the variance between models, pooled over records. Missing `values` are NaN."""
    freedom = ((~values.isnan()).sum(0) - 1).clamp(min=0).sum()
    return ((values - values.nanmean(0)).square().nansum() / freedom if freedom else fallback) + 1e-12
