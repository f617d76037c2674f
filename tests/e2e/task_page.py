"""Runs the commands of a page in docs/tasks, as a person at a terminal would."""

import os
import re
import subprocess
import textwrap

from lab import images
from tests.e2e.installation import PATIENCE


class TaskPage:
    """`variables` are what the reader has set in the shell. Files that the commands write go to `folder`."""

    def __init__(self, name, lab, folder, **variables):
        text = (images.CHECKOUT / f"docs/tasks/{name}.md").read_text()
        steps = re.findall(r"^(\d+)\. (.*?)(?=^\d+\. |\Z)", text, re.MULTILINE | re.DOTALL)
        self.left = {
            int(number): textwrap.dedent(found[1])
            for number, step in steps
            if (found := re.search(r"```sh\n(.*?) *```", step, re.DOTALL))
        }
        self.variables = variables
        self._lab, self._folder = lab, folder
        self._assignments = ""  # Those of earlier steps, which a person's shell would still have.

    def step(self, number, node=None):
        """Returns the output. Every question is answered with yes."""
        assert number == min(self.left), "a step was left out"
        script = self.left.pop(number)
        assert script.startswith("# On the node") == bool(node)
        if node:
            return node.run("env", *(f"{name}={value}" for name, value in self.variables.items()), "sh", "-euc", script)
        keyboard, terminal = os.openpty()
        with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
            keys.write(b"yes\n")
            done = subprocess.run(
                ["bash", "-euc", self._assignments + script],
                env=os.environ | self._lab.env | self.variables,
                cwd=self._folder,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=PATIENCE,
            )
        assert done.returncode == 0, done.stdout
        self._assignments += "".join(re.findall(r"^[A-Z]+=.*\n", script, re.MULTILINE))
        return done.stdout
