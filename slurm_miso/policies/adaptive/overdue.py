from dataclasses import dataclass, field
@dataclass
class Reserved:
    slots: dict = field(default_factory=dict)
    reasons: dict = field(default_factory=dict)
def make_room(draft, worth): return Reserved()
