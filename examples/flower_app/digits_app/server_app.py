"""The ServerApp. The import of fedsim and the line that wraps `grid` are all that was added."""

from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fedsim
from digits_app.task import Net

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model, config = Net(), context.run_config
    grid = fedsim.record(grid, model, input_shape=(1, 28, 28), mean=[0.5], std=[0.5], out=config["observations"])
    FedAvg().start(
        grid=grid,
        initial_arrays=ArrayRecord(model.state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
    )
