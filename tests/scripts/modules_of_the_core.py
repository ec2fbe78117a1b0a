"""Print the modules that `import emapytree` loads, and then reach two parts that load on use."""

import sys

import emapytree

print(*sys.modules)
print(emapytree.PostHocEMA is emapytree.posthoc.PostHocEMA, emapytree.integration.Callback.__name__)
