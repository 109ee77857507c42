"""One module for each kernel family: its axes, its legality rules and its resources. Its import here registers it."""

from ..spec import Instance
from .block_codes import BlockCodes as BlockCodes
from .block_rows import BlockRows as BlockRows
from .block_table import BlockTable as BlockTable
from .block_weights import BlockWeights as BlockWeights
from .codes import Codes as Codes
from .combine import Combine as Combine
from .decode import Decode as Decode
from .dequantize import Dequantize as Dequantize
from .direct import Direct as Direct
from .hidden_gradient import HiddenGradient as HiddenGradient
from .route import Route as Route
from .router import Router as Router
from .rows import Rows as Rows
from .sort import Sort as Sort
from .tiled import Tiled as Tiled
from .wgmma import Wgmma as Wgmma

FAMILIES: dict[str, type[Instance]] = {family.family: family for family in Instance.__subclasses__()}
