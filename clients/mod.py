"""The client defenses as a Flower mod, for an app that knows nothing else of fedsim."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable, Mod
from pydantic import ValidationError

from fedsim.config import Policy
from fedsim.core.errors import InputError, explain
from fedsim.core.tensors import Tensors, fault, floating
from fedsim.defenses import Prune, build_defenses, defend


def defense_mod(defenses: Sequence[Mapping[str, Any]]) -> Mod:
    """`defenses` is a policy's ``client`` list. They act on the change of the weights, with the system's entropy.

    Metrics in the reply, such as a training loss, pass as they are, and no ε covers them.
    """
    try:
        policy = Policy.model_validate({"client": [dict(defense) for defense in defenses]})
    except ValidationError as error:
        raise InputError(explain(error)) from error
    chain = build_defenses(policy, {}, entropy=True).client
    pruners = {f"fedsim-owed-{place}": d for place, d in enumerate(chain) if isinstance(d, Prune) and d.error_feedback}

    def mod(message: Message, context: Context, train: ClientAppCallable) -> Message:
        if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
            return train(message, context)
        before = _weights(message)[1]
        reply = train(message, context)
        if reply.has_error():
            return reply
        name, after = _weights(reply)
        if reason := fault(after, before):
            raise InputError(f"The reply cannot be defended: {reason}.")
        kept = context.state.array_records  # a node may get a new process for each message
        for key, pruner in pruners.items():
            pruner.owed = dict(kept[key].to_torch_state_dict()) if key in kept else {}
        change = defend({key: value - before[key] for key, value in floating(after).items()}, chain)
        for key, pruner in pruners.items():
            kept[key] = ArrayRecord(pruner.owed)
        reply.content[name] = ArrayRecord(
            {key: before[key] + change[key] if key in change else before[key] for key in after}
        )
        return reply

    return mod


def _weights(message: Message) -> tuple[str, Tensors]:
    records = message.content.array_records
    if len(records) != 1:
        raise InputError(f"A train message and its reply must each hold one ArrayRecord, not {len(records)}.")
    return next((name, dict(record.to_torch_state_dict())) for name, record in records.items())
