"""An auxiliary loss from every layer, against outliers in the residual stream."""

from megatron_lite.api import Recipe


def penalise_outliers(x, context):  # [s, b, hidden]
    squares = x.float().square()
    kurtosis = squares.square().mean(-1) / (squares.mean(-1).square() + 1e-20)  # of each token
    context.add_loss("kurtosis", kurtosis, weight=0.05)
    context.log_metric("residual rms", squares.mean(-1).sqrt())


recipe = Recipe(after_block=penalise_outliers)
