"""What a child process finds on its path when it imports mamba_ssm. It replaces itself with the drop-in."""

from mamba2_npu.compat.cuda import redirect
from mamba2_npu.compat.packages import provide

provide(__name__)
redirect()
