"""The ClientApp. It knows nothing of fedsim."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app import task

app = ClientApp()


def load(message: Message, context: Context):
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    partition = context.node_config["partition-id"], context.node_config["num-partitions"]
    return model, *task.load_data(
        *partition, context.run_config["batch-size"], context.run_config["samples-per-client"]
    )


@app.train()
def train(message: Message, context: Context) -> Message:
    model, trainloader, _ = load(message, context)
    loss = task.train(model, trainloader, context.run_config["local-epochs"], message.content["config"]["lr"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(trainloader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, _, testloader = load(message, context)
    metrics = MetricRecord({"eval_acc": task.test(model, testloader), "num-examples": len(testloader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
