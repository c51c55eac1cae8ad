"""Datatypes. Only their layouts matter to a message, which travels as packed bytes."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ccl.MPI import constants
from ccl.MPI.errors import MpiError, lacking
from ccl.MPI.handles import Handle, predefined
from ccl.MPI.layouts import Layout, joined
from ccl.MPI.memory import bytes_of
from ccl.MPI.parts import Part


@dataclasses.dataclass(eq=False)
class TypeMap:
    layout: Layout
    lb: int
    extent: int
    size: int
    """Less than the layout's only for a pair, whose padding travels too."""
    element: np.dtype[Any] | None
    """That of all its elements, if they are alike."""
    alignment: int
    """0 once it has been resized, after which a struct of it gets no padding."""
    recipe: tuple["Datatype | None", str, dict[str, Any]] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        layout = self.layout
        is_whole = layout.is_dense and layout[:2] == (0, self.extent)
        self.dense_bytes = self.extent if is_whole else 0
        """Its extent if any number of it are plain bytes, else 0."""

    def repeated(self, count: int, stride_bytes: int, offset_bytes: int = 0) -> "TypeMap":
        if (count := operator.index(count)) < 0:
            raise MpiError(constants.ERR_COUNT, f"count={count}, expected 0 or more")
        stride_bytes, offset_bytes = operator.index(stride_bytes), int(offset_bytes)
        reach = (count - 1) * stride_bytes
        layout = self.layout.repeated(count, stride_bytes).shifted(offset_bytes)
        lb, extent = (
            (self.lb + offset_bytes + min(reach, 0), self.extent + abs(reach)) if count else (0, 0)
        )
        return TypeMap(layout, lb, extent, count * self.size, self.element, self.alignment)

    def resized(self, lb: int, extent: int) -> "TypeMap":
        return dataclasses.replace(self, lb=int(lb), extent=int(extent), alignment=0)


def _joined(maps: Sequence[TypeMap]) -> TypeMap:
    maps = [each for each in maps if each.size or each.extent]
    bounding = [each for each in maps if not each.alignment] or maps
    lb = min((each.lb for each in bounding), default=0)
    extent = max((each.lb + each.extent for each in bounding), default=0) - lb
    elements = {each.element for each in maps}
    element = elements.pop() if len(elements) == 1 else None
    alignment = max((each.alignment for each in bounding), default=1)
    size = sum(each.size for each in maps)
    return TypeMap(joined([each.layout for each in maps]), lb, extent, size, element, alignment)


class Datatype(Handle):
    _null_error = constants.ERR_TYPE

    @property
    def _map(self) -> TypeMap:
        found: TypeMap = self._live()
        return found

    def _reduce_state(self) -> tuple[Any, ...]:
        return Datatype._of, (self._state,)

    def _derive(self, made: TypeMap, combiner: str, **arguments: Any) -> "Datatype":
        base = Datatype._of(self._state) if combiner != "STRUCT" else None
        return Datatype._of(dataclasses.replace(made, recipe=(base, combiner, arguments), name=""))

    def _block(self, blocklength: int, offset_bytes: int = 0) -> TypeMap:
        return self._map.repeated(blocklength, self._map.extent, offset_bytes)

    def _blocks(self, lengths: int | Sequence[int], offsets: Sequence[int], scale: int) -> TypeMap:
        pairs = zip(np.broadcast_to(lengths, len(offsets)).tolist(), offsets, strict=True)
        return _joined([self._block(length, int(offset) * scale) for length, offset in pairs])

    # ---- Making one ----

    def Dup(self) -> "Datatype":
        return self._derive(self._map, "DUP")

    def Create_contiguous(self, count: int) -> "Datatype":
        return self._derive(self._block(count), "CONTIGUOUS", count=count)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> "Datatype":
        made = self._block(blocklength).repeated(count, int(stride) * self.extent)
        return self._derive(made, "VECTOR", count=count, blocklength=blocklength, stride=stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> "Datatype":
        made = self._block(blocklength).repeated(count, stride)
        return self._derive(made, "HVECTOR", count=count, blocklength=blocklength, stride=stride)

    def Create_indexed(
        self, blocklengths: Sequence[int], displacements: Sequence[int]
    ) -> "Datatype":
        made = self._blocks(blocklengths, displacements, self.extent)
        return self._derive(made, "INDEXED", blocklengths=blocklengths, displacements=displacements)

    def Create_hindexed(
        self, blocklengths: Sequence[int], displacements: Sequence[int]
    ) -> "Datatype":
        made = self._blocks(blocklengths, displacements, 1)
        return self._derive(
            made, "HINDEXED", blocklengths=blocklengths, displacements=displacements
        )

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> "Datatype":
        made = self._blocks(blocklength, displacements, self.extent)
        return self._derive(
            made, "INDEXED_BLOCK", blocklength=blocklength, displacements=displacements
        )

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> "Datatype":
        made = self._blocks(blocklength, displacements, 1)
        return self._derive(
            made, "HINDEXED_BLOCK", blocklength=blocklength, displacements=displacements
        )

    @classmethod
    def Create_struct(
        cls,
        blocklengths: Sequence[int],
        displacements: Sequence[int],
        datatypes: Sequence["Datatype"],
    ) -> "Datatype":
        fields = list(zip(datatypes, blocklengths, displacements, strict=True))
        made = _joined([datatype._block(length, offset) for datatype, length, offset in fields])
        made.extent += -made.extent % (made.alignment or 1)  # As a C compiler pads a struct.
        kept = [Datatype(datatype) for datatype in datatypes]
        return cls()._derive(
            made,
            "STRUCT",
            blocklengths=[*blocklengths],
            displacements=[*displacements],
            datatypes=kept,
        )

    def Create_subarray(
        self,
        sizes: Sequence[int],
        subsizes: Sequence[int],
        starts: Sequence[int],
        order: int = constants.ORDER_C,
    ) -> "Datatype":
        made, stride_bytes = self._map, self.extent
        axes = [tuple(map(int, axis)) for axis in zip(sizes, subsizes, starts, strict=True)]
        for size, subsize, start in reversed(axes) if order == constants.ORDER_C else axes:
            if not 0 <= start <= size - subsize:
                text = f"{subsize} elements from {start} do not lie within a size of {size}"
                raise MpiError(constants.ERR_ARG, f"Create_subarray: {text}")
            made = made.repeated(subsize, stride_bytes, start * stride_bytes)
            stride_bytes *= size
        return self._derive(
            made.resized(0, stride_bytes),
            "SUBARRAY",
            sizes=[*sizes],
            subsizes=[*subsizes],
            starts=[*starts],
            order=order,
        )

    def Create_resized(self, lb: int, extent: int) -> "Datatype":
        return self._derive(self._map.resized(lb, extent), "RESIZED", lb=lb, extent=extent)

    Create_dup, Resized = Dup, Create_resized
    Create_darray = lacking("distributed-array datatypes (Create_darray)")
    Create_f90_integer = Create_f90_real = Create_f90_complex = lacking("Fortran 90 datatypes")
    Pack_external = Unpack_external = Pack_external_size = lacking("external data representations")
    Get_contents = Get_envelope = lacking("Get_contents and Get_envelope, but has decode")
    contents = envelope = property(Get_contents)
    Get_value_index = lacking("Get_value_index")
    Get_attr = Set_attr = Delete_attr = lacking("attributes of datatypes")
    Create_keyval = Free_keyval = Get_attr

    def Commit(self) -> Self:
        self._live()
        return self

    @classmethod
    def fromcode(cls, code: str) -> "Datatype":
        if not (found := TYPES_BY_CODE.get(code)):
            raise ValueError(f"no datatype has the code {code!r}")
        return found

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> "Datatype":
        return cls.fromcode(f"{'ifc'[typeclass]}{size}")

    # ---- Asking about one ----

    def Get_size(self) -> int:
        return self._map.size

    def Get_extent(self) -> tuple[int, int]:
        return self._map.lb, self._map.extent

    def Get_true_extent(self) -> tuple[int, int]:
        low, high = self._map.layout.bounds()
        return low, high - low

    def Get_name(self) -> str:
        return self._map.name if self else "MPI_DATATYPE_NULL"

    def Set_name(self, name: str) -> None:
        self._map.name = name

    def decode(self) -> tuple["Datatype", str, dict[str, Any]]:
        """The caller may free the datatypes in it."""
        if not self._map.recipe:
            return self, "NAMED", {}
        base, combiner, arguments = self._map.recipe
        if combiner == "STRUCT":
            arguments = arguments | {
                "datatypes": [Datatype(each) for each in arguments["datatypes"]]
            }
        return Datatype(base), combiner, arguments

    def tocode(self) -> str:
        if not self.typechar:
            raise ValueError(f"{self.name or 'a derived datatype'} has no type code")
        return self.typechar

    @property
    def typechar(self) -> str:
        element = self._map.element if self.is_named else None
        return "" if element is None or element.names else element.char.replace("S", "c")

    @property
    def typestr(self) -> str:
        element = self._map.element
        return element.str[1:] if self.typechar and element is not None else f"V{self.extent}"

    size = property(Get_size)
    name = property(Get_name, Set_name)
    extent = property(lambda self: self.Get_extent()[1])
    lb = property(lambda self: self.Get_extent()[0])
    ub = property(lambda self: sum(self.Get_extent()))
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_ub = property(lambda self: sum(self.Get_true_extent()))
    is_named = property(lambda self: not self._map.recipe)
    combiner = property(lambda self: getattr(constants, f"COMBINER_{self.decode()[1]}"))

    # ---- Packing by hand ----

    def _part_of(self, obj: object, is_written: bool) -> Part:
        memory = bytes_of(obj, is_written)[0]
        return Part.of(obj, memory, self._block(memory.size // (self.extent or 1)).layout)

    def Pack(self, inbuf: object, outbuf: object, position: int, comm: object) -> int:
        packed = self._part_of(inbuf, False).packed()
        bytes_of(outbuf, True)[0][position : position + packed.size] = packed
        return position + packed.size

    def Unpack(self, inbuf: object, position: int, outbuf: object, comm: object) -> int:
        part = self._part_of(outbuf, True)
        part.store(bytes_of(inbuf)[0][position : (end := position + part.layout.nbytes)])
        return end

    def Pack_size(self, count: int, comm: object) -> int:
        return count * self._map.layout.nbytes


def _named(name: str, code: Any) -> Datatype:
    dtype = np.dtype(code, align=True)
    size = sum(dtype[field].itemsize for field in dtype.names) if dtype.names else dtype.itemsize
    layout = Layout(0, dtype.itemsize)
    state = TypeMap(layout, 0, dtype.itemsize, size, dtype, dtype.alignment, name=f"MPI_{name}")
    return predefined(name, Datatype._of(state))


# The first name for each of numpy's codes is the one that an array of it has.
_CODES = """
    SIGNED_CHAR b SHORT h INT i LONG l LONG_LONG q UNSIGNED_CHAR B UNSIGNED_SHORT H UNSIGNED I
    UNSIGNED_LONG L UNSIGNED_LONG_LONG Q FLOAT16_T e FLOAT f DOUBLE d LONG_DOUBLE g C_BOOL ?
    C_FLOAT_COMPLEX F C_DOUBLE_COMPLEX D C_LONG_DOUBLE_COMPLEX G CHAR S1 WCHAR U1
    BYTE B PACKED B AINT p OFFSET q COUNT q INT8_T i1 INT16_T i2 INT32_T i4 INT64_T i8 UINT8_T u1
    UINT16_T u2 UINT32_T u4 UINT64_T u8 FLOAT32_T f FLOAT64_T d CXX_BOOL ? CXX_FLOAT_COMPLEX F
    CXX_DOUBLE_COMPLEX D CXX_LONG_DOUBLE_COMPLEX G SHORT_INT h,i INT_INT i,i LONG_INT l,i
    FLOAT_INT f,i DOUBLE_INT d,i LONG_DOUBLE_INT g,i CHARACTER S1 LOGICAL i INTEGER i REAL f
    DOUBLE_PRECISION d COMPLEX F DOUBLE_COMPLEX D LOGICAL1 i1 LOGICAL2 i2 LOGICAL4 i4 LOGICAL8 i8
    INTEGER1 i1 INTEGER2 i2 INTEGER4 i4 INTEGER8 i8 REAL2 e REAL4 f REAL8 d COMPLEX8 F COMPLEX16 D
"""
_ALIASES = """
    C_COMPLEX C_FLOAT_COMPLEX TWOINT INT_INT UNSIGNED_INT UNSIGNED SIGNED_SHORT SHORT SIGNED_INT INT
    SIGNED_LONG LONG SIGNED_LONG_LONG LONG_LONG BOOL C_BOOL SINT8_T INT8_T SINT16_T INT16_T
    SINT32_T INT32_T SINT64_T INT64_T F_BOOL LOGICAL F_INT INTEGER F_FLOAT REAL F_COMPLEX COMPLEX
    F_DOUBLE DOUBLE_PRECISION F_FLOAT_COMPLEX COMPLEX F_DOUBLE_COMPLEX DOUBLE_COMPLEX
    BFLOAT16_T DATATYPE_NULL LOGICAL16 DATATYPE_NULL INTEGER16 DATATYPE_NULL REAL16 DATATYPE_NULL
    COMPLEX4 DATATYPE_NULL COMPLEX32 DATATYPE_NULL
"""


def _pairs(text: str) -> list[tuple[str, str]]:
    words = text.split()
    return list(zip(words[::2], words[1::2], strict=True))


TYPES_BY_NAME = {name: _named(name, code) for name, code in _pairs(_CODES)}
TYPES_BY_CODE = {
    code: datatype
    for datatype in reversed(TYPES_BY_NAME.values())
    if datatype.typechar
    for code in (datatype.typechar, datatype._map.element.str[1:])  # type: ignore[union-attr]
}
TYPES_BY_CODE |= dict.fromkeys("cSs", TYPES_BY_NAME["CHAR"])
TYPES_BY_CODE |= {"w": TYPES_BY_NAME["WCHAR"]} | dict.fromkeys("pn", TYPES_BY_NAME["AINT"])
TYPES_BY_CODE |= {f"Z{code}": TYPES_BY_CODE[code.upper()] for code in "fdg"}
TYPES_BY_NAME["DATATYPE_NULL"] = predefined("DATATYPE_NULL", Datatype())
TYPES_BY_NAME |= {alias: TYPES_BY_NAME[name] for alias, name in _pairs(_ALIASES)}
BYTE = TYPES_BY_NAME["BYTE"]


def datatype_of(dtype: np.dtype[Any]) -> Datatype:
    """For a buffer that came with none."""
    if not dtype.isnative:
        raise BufferError(f"the buffer's {dtype} is in another byte order; name its datatype")
    found = TYPES_BY_CODE.get(dtype.char) if dtype.kind != "V" else None
    return found or BYTE.Create_contiguous(dtype.itemsize)
