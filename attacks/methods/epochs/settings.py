"""The tuned constants of the search over whole epochs."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedsim.attacks.method import Momentum, Schedule, Share, tunable
from fedsim.attacks.methods.exact.feature_inversion import FeatureInversion


@tunable
class Search:
    """How the guesses move. Learning rates are in standard deviations of an input, or in shares of a category."""

    lr: Schedule = (0.21, 0.02)
    """The learning rate at the first step and at the last."""
    effort: PositiveFloat = 1.2
    """The default steps for each record."""
    label_lr: NonNegativeFloat = 0.35
    """The labels' share of the learning rate."""
    betas: tuple[Momentum, Momentum] = (0.5, 0.9)
    """The decay rates of the search's own Adam. They are short, since each step matches another round."""
    mask_width: Schedule = (0.27, 0.07)
    """The width of the sigmoid that stands for a ReLU's mask, in standard deviations of the unit's input."""
    mask_gain: PositiveFloat = 2.0
    """The factor on the derivative that passes through the masks."""
    mask_blur: PositiveFloat = 0.55
    """The share of that width by which the masks themselves are blurred."""
    frequency_prior: NonNegativeFloat = 0.012
    """The pull toward common categories, against a gradient whose entries have a root mean square of 1."""
    one_hot_prior: NonNegativeFloat = 0.1
    """The pull toward one category in each column, at the last step. It starts from none."""
    anchoring: Share = 0.2
    """How far each step draws the mean and spread of a table's numbers to the reference's, where BatchNorm hides them.

    Left alone, a column drifts, and every row is then wrong in it.
    """
    gaussian_prior: Schedule = (0.4, 0.05)
    """The pull toward the mean of the reference records, for inputs without categories.

    It is weaker where there are fewer than two records for each unit of the first layer.
    """
    damping: PositiveFloat = 0.01
    """What is added to each variance before whitening, as a share of their mean. Noise in the update adds to it."""
    orthogonalising: NonNegativeInt = 3
    """The number of Newton-Schulz iterations on a layer's whitened residual."""
    refits: NonNegativeInt = 2
    """How often the whitening, and an unknown scale, are fitted again to the guesses."""
    point: Share = 0.5
    """Where the gradients of SGD are taken, between the weights of the first step and those of the last."""
    weight_lr: NonNegativeFloat = 0.05
    """The learning rate of a record's weight in a round of SGD."""
    rounds: PositiveInt = 32
    """The most rounds that are matched."""
    first_weight: PositiveFloat = 0.5
    """The weight of the first layer's misfit against that of each later one."""


@tunable
class MomentumModel:
    """How a client's steps of SGD with momentum are modelled."""

    stages: PositiveInt = 4
    """The most stages into which a round's steps are grouped. With 1, each record has one weight as under plain SGD."""
    least_steps: PositiveInt = 600
    """There are fewer stages where the search could otherwise not afford this many steps."""
    least_spread: NonNegativeFloat = 0.05
    """There are stages only where momentum gives the steps' weights at least this variance, over their mean."""
    assignment_lr: Schedule = (0.35, 0.12)
    """The learning rate of the chances that a record was in each stage."""


@tunable
class AdamModel:
    """How a client's steps of Adam are modelled."""

    stages: PositiveInt = 6
    """The most stages into which a round's steps are grouped. The first steps count most, so they get the shortest."""
    least_steps: PositiveInt = 600
    """There are fewer stages where the search could otherwise not afford this many steps."""
    rounds: PositiveInt = 4
    """The fewest rounds that are matched. They are the first, since later ones say less as the model learns."""
    early_bias: NonNegativeFloat = 1.0
    """The round at place k is matched as often as k to minus this power."""
    records_a_round: PositiveInt = 100
    """One round is matched for each so many records."""
    damping: PositiveFloat = 1.5
    """What takes the place of the search's damping. Adam's division leaves white errors, which whitening raises."""
    doubt: Schedule = (0.12, 0.015)
    """The share of a batch gradient's variance that is taken to be unexplained. It smooths Adam's division."""
    dropout_power: NonNegativeFloat = 1.5
    """The variance of a batch's gradient grows as the share that all dropouts keep, to minus this power."""
    assignment_lr: Schedule = (0.35, 0.12)
    """The learning rate of the chances that a record was in each stage."""
    path_lr: Share = 0.3
    """How fast the weights of each stage follow the simulation of the client."""


@tunable
class Missing:
    """How the entries that pruning dropped are dealt with."""

    damping: PositiveFloat = 0.03
    """What takes the place of the search's damping."""
    ridge: PositiveFloat = 0.003
    """The share of each kept entry's variance that is taken for noise."""
    iterations: PositiveInt = 20
    """The iterations of conjugate gradients in each step."""
    prior: PositiveFloat = 3.0
    """The factor on a table's priors, which must make up for the dropped entries."""


@tunable
class Settings:
    table: Search = Search()
    """The search for the rows of a table with categories."""
    few_rows: Search = Search(lr=(0.3, 0.02), label_lr=0.8, orthogonalising=0, damping=0.05)
    """The search for such rows under plain SGD, where they are few.

    Soon little is left of the residual but the errors of the client's model, which a sharper metric would raise.
    """
    few_for_a_unit: NonNegativeFloat = 1.5
    """The most rows for each unit of the first layer that count as few."""
    continuous: Search = Search(
        lr=(0.6, 0.05), effort=3.0, betas=(0.4, 0.9), mask_blur=0.7, mask_width=(0.6, 0.1), mask_gain=0.7, damping=0.05
    )
    """The search for other inputs, such as images."""
    momentum: MomentumModel = MomentumModel()
    adam: AdamModel = AdamModel()
    missing: Missing = Missing()
    second_search: Share = 0.25
    """The steps of the search that tells which guesses are sure, as a share of the first one's."""
    inversion: FeatureInversion = FeatureInversion()
    inversion_steps: PositiveInt = 200
    """The steps in which the features under a fully connected layer are inverted."""
