"""Says which chunks will be needed next. `learning` counts what goes together, and `Predictor` answers from that."""

from dedup.prediction.forecast import Forecast, Prediction
from dedup.prediction.predictor import Predictor

__all__ = ["Forecast", "Prediction", "Predictor"]
