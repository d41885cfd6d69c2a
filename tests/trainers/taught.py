"""Six steps of each method that samples for a teacher. The curves are torch's and TRL's: see tests/parity."""

from tests.trainers import tiny

ROWS = tiny.chats(12)
# Greedy, so that the curves don't depend on whose random numbers are used.
SETTINGS = {
    "gkd": {"temperature": 1e-6, "beta": 0.3},
    "on_policy_distillation": {"temperature_sampling": 0, "alpha": 0.7, "temperature": 3.0},
    "seq_kd": {"temperature_sampling": 0},
}
NEW_TOKENS = 6
CURVES = {
    "gkd": [0.197179, 0.203637, 0.193444, 0.182965, 0.17694, 0.186532],
    "on_policy_distillation": [1.752209, 1.723558, 1.619949, 1.546505, 1.553825, 1.377541],
    "seq_kd": [5.801622, 5.622373, 5.681862, 4.903024, 3.725138, 5.8349],
}


def config(folder, method):
    student, teacher = (
        tiny.write_model(folder / f"model-{seed}", seed, initializer_range=0.2, num_hidden_layers=1) for seed in (0, 1)
    )
    trainer = {"trainer_type": method, "max_completion_length": NEW_TOKENS, "shuffle_train_dataset": False}
    trainer |= SETTINGS[method] | (
        {"max_completion_length": None, "max_new_tokens": NEW_TOKENS} if method == "gkd" else {}
    )
    return tiny.config(folder, student, ROWS, trainer=trainer, teacher_model={"name_or_path": str(teacher)})
