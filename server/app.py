"""The ServerApp runs an honest strategy, on a grid that the adversary listens to.

Outside it, a client is known by its client index, from 0, and never by its node.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedsim.config import Federation
from fedsim.core import wire
from fedsim.core.errors import RunError
from fedsim.core.frozen import changing_state
from fedsim.core.observation import Observation
from fedsim.defenses import Defenses, on_a_mean
from fedsim.server.flower_strategy import FlowerStrategy, MakeStrategy
from fedsim.server.follower import Follower
from fedsim.server.grids import Orderly
from fedsim.server.listener import Capture, Listener
from fedsim.server.node_discovery import call_roll
from fedsim.server.released import ReleasedModels
from fedsim.server.secagg import SecureSum, Sharing
from fedsim.server.server_optimizer import find_undo
from fedsim.server.split import SplitServer
from fedsim.server.strategy import Averaging, RoundLog
from fedsim.server.tampering import Tampering
from fedsim.server.threat_model import ThreatModel
from fedsim.server.transcript_files import Write
from fedsim.server.wiretap import Wiretap

MAX_EVALUATIONS = 50
GRACE_SECONDS = 3.0
"""The server waits this long beyond the timeout, so that a client which stops itself can say so."""


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The configuration is all that the server is told. There is no data in it, and no client's seed."""

    known: Observation
    """This observation has the initial model, and no update yet."""
    settings: Federation
    defenses: Defenses
    sharing: Sharing | None
    weights: Sequence[float]
    private_noise: Sequence[float]
    """Under DP-SGD the noise on each client's update has this deviation. It follows from public settings."""
    private_bound: float | None = None
    """Under DP-SGD each sample's gradient is clipped to this norm."""
    threat: ThreatModel
    seed: int
    attacked: Collection[int]
    targets: int
    same_inputs: bool
    only: int | None = None
    evaluations: int = MAX_EVALUATIONS
    """The model goes into the log in at most this many rounds, evenly spaced up to the last."""
    at_once: int = 64
    """This many clients are asked before any reply is aggregated."""
    ask_for_start: bool = False
    """If this is set, the initial weights are taken from the first client."""
    transcripts: Write | None = None
    """This stores the files of the transcripts. Without it none are kept."""
    follow_released: bool = True
    strategy: MakeStrategy | None = None
    """This makes the Flower strategy that ``federation.strategy`` names."""

    def with_tampering(self, threat: Tampering) -> "ServerConfig":
        """Return the configuration of a server that cheats in every round, and keeps nothing but what it finds."""
        rounds = range(1, self.settings.rounds + 1)
        return replace(self, threat=threat, attacked=rounds, same_inputs=False, transcripts=None, evaluations=1)


def server_app(config: ServerConfig, keep: Callable[[Capture], None], log: Callable[[RoundLog], None]) -> ServerApp:
    app, model, settings, defenses = ServerApp(), config.known.model, config.settings, config.defenses

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        nodes, absent = call_roll(grid, len(config.weights), settings.timeout + GRACE_SECONDS)
        index = {node: number for number, node in enumerate(nodes)}
        weights = dict(zip(nodes, config.weights, strict=True))
        grid = Orderly(grid, config.at_once, settings.timeout + GRACE_SECONDS, absent)
        if config.ask_for_start:
            model.load_state_dict(_start(grid, next(n for n in nodes if n not in absent)).to_torch_state_dict())
        state = changing_state(model)
        if settings.strategy and not config.strategy:
            raise RunError(f"The server was not given the strategy {settings.strategy.name!r}.")
        flower = FlowerStrategy(config.strategy, settings.lr, config.seed) if config.strategy else None
        wiretap, released = Wiretap(state), ReleasedModels(model, settings, find_undo(flower.inner) if flower else None)
        listener = Listener(
            known=config.known,
            keep=keep,
            attacked=config.attacked.__contains__,
            targets=config.targets,
            threat=config.threat,
            weights=weights,
            seed=config.seed,
            only=None if config.only is None else nodes[config.only],
            same_inputs=config.same_inputs,
            private_bound=config.private_bound,
            private_noise=dict(zip(nodes, config.private_noise, strict=False)),
            wiretap=wiretap if config.sharing else None,
            follower=_follower(config),
        )

        def end_round(entry: RoundLog) -> None:
            assert entry.model is not None
            released.add(entry.model, entry.round)
            masked = bool(entry.mean) and not released.shows(entry.mean or {})
            listener.see_release(
                released, entry.accepted, [*defenses.server_each, *on_a_mean(defenses.server_mean, entry.share)]
            )
            due = (settings.rounds - entry.round) % math.ceil(settings.rounds / config.evaluations) == 0
            accepted = [index[node] for node in entry.accepted]
            refused = {index[node]: reason for node, reason in entry.refused.items()}
            parts = [[index[node] for node in part] for part in wiretap.parts()]
            entry = replace(entry, model=entry.model if due else None, mean=None, masked=masked)
            log(replace(entry, accepted=accepted, refused=refused, parts=parts))

        strategy = Averaging(model, settings, defenses, weights=weights, seed=config.seed, log=end_round, flower=flower)
        if config.sharing:
            grid = SecureSum(config.sharing, weights, state, config.seed).wrap(wiretap.tap(grid), context)
        if isinstance(settings.cut, str):
            grid = SplitServer(config.known, settings.cut, config.seed).wrap(grid)
        strategy.start(listener.tap(grid), ArrayRecord(state), num_rounds=settings.rounds)

    return app


def _follower(config: ServerConfig) -> Follower | None:
    if not config.transcripts or config.settings.cut:
        return None
    clients, secure = min(config.targets, len(config.weights)), bool(config.sharing)
    return Follower(
        config.transcripts, config.known.model, clients=clients, released=config.follow_released, secure=secure
    )


def _start(grid: Grid, node: int) -> ArrayRecord:
    (reply,) = grid.send_and_receive([Message(RecordDict(), node, f"query.{wire.START}")])
    if reply.has_error():
        raise RunError(f"The first client did not give the starting weights: {reply.error.reason}")
    return reply.content.array_records[wire.WEIGHTS]
