from importlib import import_module

from ft.engine.trainers.stepping import SteppingTrainer


def trainer_class(method: str) -> type[SteppingTrainer]:
    """Imported on demand, because each of TRL's trainers takes time to import and can break on its own."""
    return getattr(import_module(f"ft.engine.trainers.{method}"), f"{method.capitalize()}Trainer")
