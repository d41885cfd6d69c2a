"""Every comparison with PyTorch on SmolLM2-135M, then the scaling checks. It needs a quiet machine.

python -m benchmarks [--data gsm8k-test.jsonl]
"""

import argparse
import subprocess
import sys

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", help="JSON Lines with question and answer; without it, TRL is left out")
data = parser.parse_args().data

for module, *arguments in [
    ["training_step"],
    ["training_step", "--once", "--lora", "16"],
    ["training_step", "--once", "--batch", "4", "--length", "1024", "--steps", "1"],
    *([module, "--data", data] for module in ("fine_tuning", "dpo_epoch", "grpo_step") if data),
    ["decoding"],
    ["scaling"],
]:
    print("\n==", module, *arguments, flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], check=True)
