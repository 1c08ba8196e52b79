"""What the runtime knows of a draft: memory that is built after the weights, and is the last to give way."""

from outsize.accelerator import Device
from outsize.planning.plan import Plan


class Draft:
    """By itself, it stands for the draft of a plan that has none. Nothing in a draft may refer to its model."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.is_present = False
        self.tokens_drafted = self.tokens_accepted = 0

    def build(self) -> None:
        self.is_present = True

    def drop(self) -> None:
        self.is_present = False

    def held_bytes(self, device: Device) -> int:
        return self.plan.draft_bytes[device] if self.is_present else 0

    def vacated_bytes(self, device: Device) -> int:
        return self.plan.draft_bytes[device] - self.held_bytes(device)

    def give_way(self, device: Device) -> bool:
        """Returns whether that freed any memory on the device."""
        if held := self.held_bytes(device):
            self.drop()
        return held > 0
