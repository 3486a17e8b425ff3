"""The job that trains one policy once, with the adversary listening."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import safetensors.torch
from pydantic import BaseModel

from fedsim.config import CONTROL
from fedsim.core.errors import RunError
from fedsim.core.files import write_whole
from fedsim.core.results import Failure, Guarantee, Round
from fedsim.core.seeds import threads
from fedsim.core.tensors import digest, floating, separate
from fedsim.experiment.deployment.submit import Deployed
from fedsim.experiment.federation import SimulatedFederation
from fedsim.experiment.jobs.context import JobContext
from fedsim.experiment.run_folder import WORK, file_stem
from fedsim.experiment.storage.ground_truth import UpdateRecord
from fedsim.experiment.storage.transcript_records import TranscriptRecord
from fedsim.runtimes.link import Link
from fedsim.scoring.divergence import find_divergence
from fedsim.scoring.metrics import measure
from fedsim.scoring.utility import utilities
from fedsim.server.listener import Capture


class Trial(BaseModel):
    accuracy: float | None = None
    utility: float | None = None
    """The value of ``scoring.metric``, if that is set."""
    site_accuracy: list[float] = []
    rounds: list[Round] = []
    guarantees: list[Guarantee] = []
    bytes_sent: int = 0
    updates: list[UpdateRecord] = []
    transcripts: list[TranscriptRecord] = []
    final_model: str | None = None
    """The file with the final weights, where they are to be attacked."""
    rows: dict[int, list[int]] = {}
    """The numbers of the training rows that reached those weights, by client index."""
    model_sha256: str | None = None
    diverged: str | None = None
    failure: Failure | None = None


@dataclass(frozen=True)
class Train:
    policy: str
    repeat: int
    link: Link | None = None
    """The SuperLink to train on, if any."""
    kind: ClassVar[str] = "train"
    reads: ClassVar[list[str]] = []

    @property
    def key(self) -> str:
        return file_stem(self.policy) + (f"+repeat{self.repeat}" if self.repeat else "")

    def federation(self, context: JobContext) -> SimulatedFederation:
        spec = context.spec
        return SimulatedFederation(spec, spec.public.policy(self.policy), spec.seed(self.repeat))

    def __call__(self, context: JobContext) -> Trial:
        spec, updates = context.spec, list[UpdateRecord]()
        federation = self.federation(context)

        def keep(capture: Capture) -> None:
            if capture.view == "received" or spec.experiment.adversary.released:
                updates.extend(context.record(federation, capture, self.policy, self.key, self.repeat))

        attacked = spec.experiment.attacked_rounds(federation.resolved.federation.rounds)
        launch = Deployed(self.link, context.folder / WORK, self.policy, self.repeat) if self.link else context.launch
        write = None
        if spec.experiment.adversary.keeps_transcripts:
            write = context.store.begin_transcripts(
                context.transcripts_folder(self.key), spec.public.controls[self.policy]
            )
        with threads(context.training_threads):
            model = spec.model(self.repeat, self.policy)
            trained = federation.run(model, keep, attacked=attacked, evaluate=True, launch=launch, transcripts=write)
            tests = [spec.data.test, *(client.test for client in spec.data.clients)]
            device = federation.resolved.federation.device
            overall, *sites = utilities(trained.model, spec.public.task, tests, device=device)
            utility = None
            if metric := spec.experiment.scoring.metric:
                chosen = functools.partial(measure, metric, spec.public.task)
                (utility,) = utilities(trained.model, spec.public.task, tests[:1], chosen, device)
        diverged = find_divergence(spec.model(self.repeat, self.policy), trained.model, trained.rounds, spec.data.test)
        if federation.resolved.sharing and not any(entry.clients for entry in trained.rounds):
            raise RunError("secure aggregation halted in every round, as too few clients were left.")
        final = (
            f"{WORK}/{self.key}.final.safetensors" if spec.experiment.adversary.members and not self.repeat else None
        )
        if final:
            write_whole(context.store.path(final), safetensors.torch.save(separate(trained.model.state_dict())))
        return Trial(
            accuracy=overall,
            utility=utility,
            site_accuracy=sites,
            rounds=trained.rounds,
            guarantees=trained.guarantees,
            bytes_sent=trained.bytes_sent,
            updates=updates,
            transcripts=context.transcripts(federation, self.policy, self.key, self.repeat, trained.rounds),
            final_model=final,
            rows=federation.rows_trained(trained.rounds) if final else {},
            model_sha256=digest(floating(trained.model.state_dict()).values()),
            diverged=diverged,
        )

    def failed(self, context: JobContext, error: str) -> Trial:
        """Return a failed trial, or stop the run if it is the control's or a deployment's.

        Without the control nothing can be judged, and a deployment's faults pass. Both are left to ``--resume``.
        """
        if self.link or self.policy == CONTROL:
            raise RunError(f"Training “{self.policy}” failed: {error}")
        return Trial(failure=Failure(stage="training", error=error))
