"""The ServerApp: an honest strategy, on a grid that the adversary listens to."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedsim.server.adversary import Adversary
from fedsim.server.secure import SecureSum
from fedsim.server.strategy import Averaging


def server_app(strategy: Averaging, adversary: Adversary, secure: SecureSum | None = None) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        initial = ArrayRecord(strategy.model.state_dict())
        grid = secure.wrap(grid, context) if secure else grid
        strategy.start(adversary.tap(grid), initial, num_rounds=strategy.settings.rounds)

    return app
