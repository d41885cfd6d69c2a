"""Six steps of each method with a teacher, and of `sft`. The curves are torch's and TRL's: see tests/parity."""

from tests.trainers import tiny

ROWS = tiny.chats(12)
# Greedy, so that the curves don't depend on whose random numbers are used.
SETTINGS = {
    "sft": {},
    "distillation": {"alpha": 0.7, "temperature": 3.0},
    "gkd": {"temperature": 1e-6, "beta": 0.3},
    "on_policy_distillation": {"temperature_sampling": 0, "alpha": 0.7, "temperature": 3.0},
    "seq_kd": {"temperature_sampling": 0},
}
ON_TEXT = ("sft", "distillation")
NEW_TOKENS = 6
CURVES = {
    "sft": [6.272833, 5.149314, 4.530568, 5.424941, 4.112747, 4.465253],
    "distillation": [2.70774, 2.393951, 2.189179, 2.426526, 2.043739, 2.129833],
    "gkd": [0.197179, 0.203637, 0.193444, 0.182965, 0.17694, 0.186532],
    "on_policy_distillation": [1.752209, 1.723558, 1.619949, 1.546505, 1.553825, 1.377541],
    "seq_kd": [5.801622, 5.622373, 5.681862, 4.903024, 3.725138, 5.8349],
}


def config(folder, method):
    student, teacher = (
        tiny.write_model(folder / f"model-{seed}", seed, initializer_range=0.2, num_hidden_layers=1) for seed in (0, 1)
    )
    trainer = {"trainer_type": method, "shuffle_train_dataset": False} | SETTINGS[method]
    if method not in ON_TEXT:
        trainer["max_new_tokens" if method == "gkd" else "max_completion_length"] = NEW_TOKENS
    guide = {} if method == "sft" else {"teacher_model": {"name_or_path": str(teacher)}}
    return tiny.config(folder, student, ROWS, trainer=trainer, mixture={"pack_tokens": False}, **guide)
