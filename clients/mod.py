"""A Flower mod applies the client defenses in an app that knows nothing else of fedsim."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MessageType

from fedsim.clients.node import Masking
from fedsim.clients.same_model import remember
from fedsim.clients.secagg import answer_stage, hold_back, is_stage
from fedsim.config import Policy
from fedsim.core import wire
from fedsim.core.errors import InputError, validating
from fedsim.core.tensors import changed_by, fault, floating
from fedsim.defenses import Defenses, Prune, build_defenses, check_withheld, defend, may_add_noise
from fedsim.defenses.accounting import entry_exponent
from fedsim.defenses.guard import Refusal
from fedsim.flower_compat.messages import ClientAppCallable, Mod, error_reply, kind_of


def defense_mod(defenses: Sequence[Mapping[str, Any]], *, secure_aggregation: bool = False) -> Mod:
    """Build a mod that applies `defenses` to the change of the weights, with the system's entropy.

    `defenses` is a policy's ``client`` list.

    With `secure_aggregation` the change leaves only masked, for a server whose `defense_grid` has ``shares``. Metrics
    in the reply, such as a training loss, pass as they are, and no ε covers them.
    """
    with validating():
        policy = Policy.model_validate({"client": [dict(defense) for defense in defenses]})
    return chain_mod(build_defenses(policy, {}, entropy=True), secure_aggregation=secure_aggregation)


def chain_mod(defenses: Defenses, *, secure_aggregation: bool, answer: ClientAppCallable = answer_stage) -> Mod:
    """Build `defense_mod` from defenses that are built already. `answer` takes part in secure aggregation."""
    chain, guard = defenses.client, defenses.guard
    pruners = {
        f"fedsim-owed-{number}": d for number, d in enumerate(chain) if isinstance(d, Prune) and d.error_feedback
    }
    whole = secure_aggregation or any(map(may_add_noise, chain))  # or the keys tell which branches the rows took

    def mod(message: Message, context: Context, train: ClientAppCallable) -> Message:
        if kind_of(message) != MessageType.TRAIN:
            return train(message, context)
        if secure_aggregation and is_stage(message):
            return answer(message, context)
        before = wire.only_arrays(message.content.array_records)[1]
        check_withheld(chain, before)
        if secure_aggregation and guard and guard.same_model:
            remember(context, before)
        try:
            with guard.watching(before) if guard else nullcontext():
                reply = train(message, context)
        except Refusal as refusal:
            return error_reply(message, str(refusal), raised=True)
        if reply.has_error() or (guard and not (chain or secure_aggregation)):
            return reply
        name, after = wire.only_arrays(reply.content.array_records)
        if reason := fault(after, before):
            raise InputError(f"The reply cannot be defended: {reason}.")
        after = before | after if whole else after
        kept = context.state.array_records  # a node may get a new process for each message
        for key, pruner in pruners.items():
            pruner.owed = dict(kept[key].to_torch_state_dict()) if key in kept else {}
        change = defend({key: value - before[key] for key, value in floating(after).items()}, chain)
        for key, pruner in pruners.items():
            kept[key] = ArrayRecord(pruner.owed)
        if secure_aggregation:
            reply.content[name] = ArrayRecord()  # which tells the server where its strategy expects the weights
            reply.content[wire.UPDATE] = ArrayRecord(change)
            return hold_back(reply, context, Masking(exponent=entry_exponent(chain)))
        defended = changed_by(before, change)
        reply.content[name] = ArrayRecord({key: defended[key] for key in after})
        return reply

    return mod
