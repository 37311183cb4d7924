"""The seeded plan of a night: which units are wanted, what each needs, and what will go wrong with it."""

import random
from dataclasses import dataclass

# What `agent.sh` does with a part, and how many parts in a hundred are of that kind.
MENDED = {
    "conflicts": 6,  # It also adds a line to the end of NEWS.
    "fails-check": 6,  # Its example is wrong at first.
    "rejected": 4,  # The reviewer finds a TODO in it at first.
}
HOPELESS = {
    "gives-up": 1,  # The builder commits half of it, and runs `fail`.
    "crashes": 1,  # Each attempt leaves a file behind, and exits with 1.
    "always-rejected": 1,  # The reviewer rejects it, and the builder gives up.
    "never-passes": 1,  # It fails the check, and neither the reviewer nor the builder can mend it.
}
PLAIN = "plain"


@dataclass(frozen=True)
class Part:
    name: str
    kind: str
    needs: tuple[str, ...]
    length: int
    can_be_built: bool

    @property
    def path(self) -> str:
        # A hundred files to a directory, so that git's trees stay small in a large plan.
        return f"units/{self.name[:-2]}/{self.name}.unit"

    @property
    def definition(self) -> str:
        return " + ".join(["1 inch", *(f"1 {name}" for name in self.needs)])

    @property
    def text(self) -> str:
        return f"define: {self.definition}\nexample: {self.length}\n"

    @property
    def row(self) -> str:
        return "\t".join([self.name, self.kind, ",".join(self.needs) or "-", self.path, self.definition, str(self.length)])


def make_plan(size: int, seed: int, is_plain: bool) -> list[Part]:
    """Each part needs up to two of the 30 before it. Even a small plan has a part of every kind, unless it is plain."""
    rng = random.Random(seed)
    shares = {} if is_plain else MENDED | HOPELESS
    kinds = [kind for kind, share in shares.items() for _ in range(max(1, size * share // 100))]
    kinds += [PLAIN] * (size - len(kinds))
    rng.shuffle(kinds)
    plan: list[Part] = []
    for number, kind in enumerate(kinds[:size]):
        recent = plan[-30:]
        needs = rng.sample(recent, min(len(recent), rng.choice([0, 0, 1, 1, 2])))
        length = 254 + sum(part.length for part in needs)
        can_be_built = kind not in HOPELESS and all(part.can_be_built for part in needs)
        plan.append(Part(f"u{number:04}", kind, tuple(part.name for part in needs), length, can_be_built))
    return plan
