"""The arrays that measurements come to the host in. Importing this costs no torch."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
