"""NumPy. On a GPU its arrays become CuPy's."""

from typing import Any

from oakum.frameworks.adapter import Adapter, Switch
from oakum.frameworks.cupy import CUPY


class NumPy(Adapter):
    name = "NumPy"
    module_name = "numpy"

    def owns(self, value: object) -> bool:
        return isinstance(value, self.module.ndarray)

    def join(self, arrays: Any) -> Any:
        # The plain function would drop the masks.
        masked = any(hasattr(array, "mask") for array in arrays)
        return (self.module.ma if masked else self.module).concatenate(list(arrays))

    def move(self, array: Any, index: int) -> Any:
        if array.dtype.kind in "OSUTMm":  # Labels, names and dates travel with a batch, and stay on the host.
            return array
        if hasattr(array, "mask"):
            raise TypeError("A masked array would lose its mask on a GPU. Move its .data and .mask instead.")
        return CUPY.load().asarray(array)

    def switches(self, module: Any) -> dict[str, Switch]:
        def errors() -> dict[str, str]:  # The other two ways need a callback, which does not travel.
            return {kind: way for kind, way in module.geterr().items() if way not in ("call", "log")}

        return {"errors": Switch(errors, lambda ways: module.seterr(**ways))}


NUMPY = NumPy()
