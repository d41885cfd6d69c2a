"""Two generations of each method that learns from rewards. Given the samples, TRL has these curves: tests/parity."""

from tests.trainers import tiny

ROWS = [{"prompt": [{"role": "user", "content": text}]} for text in ("2+2", "a colour")]
OPTIONS = {"num_iterations": 2, "beta": 0.1, "max_completion_length": 6, "learning_rate": 3e-3, "weight_decay": 0.0}
CURVES = {
    "grpo": [0.0, -0.113088, 0.008446, -0.098887],
    "gspo": [0.0, 0.037086, 0.009885, 0.017853],
    "rloo": [0.0, -0.15, 0.0, -0.298994],
}


def evenness(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) for ids in completion_ids]


def config(folder, method):
    model = tiny.write_model(folder / "model", initializer_range=0.2, num_hidden_layers=1)
    trainer = {"trainer_type": method, "reward_funcs": [evenness], "max_training_steps": 4, "clip_grad": 1}
    return tiny.config(folder, model, ROWS, trainer=trainer | OPTIONS | {"shuffle_train_dataset": False})
