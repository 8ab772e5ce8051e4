"""A user's program that leans on what release 0.3 added. Run it from a copy of this folder."""

import stabsearch as ss

found = ss.search("config.yaml", out="new", seed=1)
assert found.recommended.lr <= found.forecast.lr_safe
bases = {choice.axis: choice.basis for choice in found.choices}
assert bases["optimizer.weight_decay"] == "better"

job = ss.train(found)
print(f"held out: {job.loss(job.model, job.validation[:]).item():.0f}")
