"""Train one of the open jobs, in a plain loop that knows nothing of stabsearch.

python experiments/rescue/train.py --job nan_batch --save ckpt.pt    # up to the checkpoint
python experiments/rescue/train.py --job nan_batch --resume ckpt.pt  # the rest, which breaks
python experiments/rescue/train.py --job nan_batch --clean           # all of it, with no fault
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from jobs import JOBS
from recipes import RECIPES, STEPS
from torch import Tensor


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten())


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    recipe = RECIPES[args.job](args.clean)
    model, optimizer = recipe.model, recipe.optimizer
    (inputs, labels), (held_inputs, held_labels) = recipe.data
    peak = optimizer.defaults["lr"] * args.lr_scale
    scaler = torch.amp.GradScaler("cpu", enabled=recipe.fp16)

    done = 0
    if args.resume:
        checkpoint = torch.load(args.resume)
        done = checkpoint["step"]
        model.load_state_dict(checkpoint["model"])
        scaler.load_state_dict(checkpoint["scaler"])
        if recipe.restores_optimizer:
            optimizer.load_state_dict(checkpoint["optimizer"])

    last = JOBS[args.job].checkpoint if args.save else STEPS
    for step in range(done + 1, last + 1):
        recipe.before_step(step)
        for group in optimizer.param_groups:
            group["lr"] = peak * recipe.schedule(step)
        # A batch depends only on the seed and the step, so a resumed job sees the same ones.
        order = np.random.default_rng([args.data_seed, step])
        rows = torch.from_numpy(order.integers(len(inputs), size=recipe.batch_size))
        with torch.autocast("cpu", torch.float16, enabled=recipe.fp16):
            loss = cross_entropy(model(recipe.load(step, inputs[rows])), labels[rows])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % args.log_every == 0:
            print(f"step {step} loss {loss.item():.4f}")

    if args.save:
        checkpoint = {
            "step": last,
            "model": model.state_dict(),
            "optimizer": recipe.store(optimizer.state_dict()),
            "scaler": scaler.state_dict(),
        }
        torch.save(checkpoint, args.save)
    model.eval()
    with torch.no_grad(), torch.autocast("cpu", torch.float16, enabled=recipe.fp16):
        print(f"held-out loss {cross_entropy(model(held_inputs), held_labels).item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--job", choices=RECIPES, required=True)
    parser.add_argument("--clean", action="store_true", help="leave the fault out")
    parser.add_argument("--save", metavar="FILE", help="stop at the checkpoint's step, and save")
    parser.add_argument("--resume", metavar="FILE")
    parser.add_argument("--lr-scale", type=float, default=1.0)
    parser.add_argument("--data-seed", type=int, default=0)
    parser.add_argument("--log-every", type=int, default=50)
    main(parser.parse_args())
