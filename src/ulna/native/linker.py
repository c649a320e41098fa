"""Linking the ELF objects that LLVM writes into this process.

LLVM has a linker of its own, but loading LLVM takes longer, and more memory, than all the rest of a start. With this
one, a model whose code is cached never loads it.

An object refers only to its own sections, to functions of libc and Python, and to code that is already linked. Objects
are copied one after another into an image, and their relocations are applied:

    | code | constants | stubs | code | constants | stubs | ...

A library may lie beyond the reach of a call instruction, so each symbol has a stub nearby: a jump through a slot that
holds the symbol's whole address. The slots also serve as the global offset table (GOT).
"""

import struct
from collections.abc import Sequence

from ulna.errors import UnsupportedError
from ulna.memory import aligned
from ulna.native import elf
from ulna.native.system import SYSTEM

_CACHE_LINE = 64
_STUB = struct.Struct("<8sQ")
_SLOT = 8
"""Where the address lies in a stub."""
_JUMPS = {
    elf.X86_64: bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]; padding
    elf.AARCH64: struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, . + 8; br x16
}

# The kinds of relocation, which the two architectures' ABIs number apart.
_PC32, _PLT32, _GOTPCREL, _GOTPCRELX, _REX_GOTPCRELX = 2, 4, 9, 41, 42
_PREL32, _ADR_PREL_PG_HI21, _JUMP26, _CALL26, _ADR_GOT_PAGE, _LD64_GOT_LO12_NC = 261, 275, 282, 283, 311, 312
_LOW_12_UNITS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16, _LD64_GOT_LO12_NC: 8}
"""ADD_ABS_LO12_NC and LDST8 to LDST128, which hold an offset within a page in units of so many bytes."""
_CALLS = {_PLT32, _JUMP26, _CALL26}
_THROUGH_GOT = {_GOTPCREL, _GOTPCRELX, _REX_GOTPCRELX, _ADR_GOT_PAGE, _LD64_GOT_LO12_NC}
_DISTANCES = {_PC32, _PLT32, _GOTPCREL, _GOTPCRELX, _REX_GOTPCRELX, _PREL32}

PAGE = 4096
"""What AArch64's `adrp` counts in, whatever the system's page size."""
ERRATUM_843419_OFFSETS = (PAGE - 8, PAGE - 4)
"""On a Cortex-A53, an `adrp` at these places in a page can give a later load or store a wrong address."""
_ADRP_NOT_ADR = 1 << 31


def _field(value: int, bits: int, unit: int = 1) -> int:
    """`value / unit` in two's complement. Cutting it short would send the code to a wrong address."""
    count, rest = divmod(value, unit)
    if rest or not -(1 << (bits - 1)) <= count < 1 << (bits - 1):
        raise UnsupportedError(f"the code can't be linked: {value} doesn't fit in {bits} bits with a unit of {unit}")
    return count & ((1 << bits) - 1)


def relocated(word: int, kind: int, place: int, target: int) -> int:
    """The 32 bits at the address `place`, patched to refer to `target`."""
    if kind in _DISTANCES:
        return _field(target - place, 32)
    if kind in (_JUMP26, _CALL26):
        return word | _field(target - place, 26, unit=4)
    if kind in _LOW_12_UNITS:
        return word | _field(target % PAGE, 13, _LOW_12_UNITS[kind]) << 10  # 12 bits, and a sign that is never set
    if kind in (_ADR_PREL_PG_HI21, _ADR_GOT_PAGE):
        page = target - target % PAGE
        if place % PAGE in ERRATUM_843419_OFFSETS:  # `adr` gives the same address, from within 1 MiB
            word, distance = word & ~_ADRP_NOT_ADR, _field(page - place, 21)
        else:
            distance = _field(page - (place - place % PAGE), 21, unit=PAGE)
        high, low = divmod(distance, 4)
        return word | (low << 29) | (high << 5)
    raise UnsupportedError(f"the code can't be linked: it has a relocation of the unknown kind {kind}")


def _find_in_process(name: str) -> int:
    if not (address := SYSTEM.address_of(name)):
        raise UnsupportedError(f"the code can't be linked: this process has no function {name!r}")
    return address


class PlacedObject:
    """An object file, with an offset in the image for each section that is loaded and for its stubs."""

    def __init__(self, data: bytes, start: int) -> None:
        self._file = elf.ObjectFile(data)
        self._offsets: dict[int, int] = {}
        for number, section in enumerate(self._file.sections):
            if section.is_loaded:
                self._offsets[number] = aligned(start, max(section.alignment, _CACHE_LINE))
                start = self._offsets[number] + section.size
        self._stubs = aligned(start, _STUB.size)
        self.end = self._stubs + _STUB.size * len(self._file.symbols)

    def link(self, image: bytearray, base: int) -> dict[str, int]:
        """Copy the object into `image`, which will lie at `base`, and return the addresses that it defines."""
        file = self._file
        for number, offset in self._offsets.items():
            image[offset : offset + file.sections[number].size] = file.contents(file.sections[number])

        addresses, defined = {}, {}
        for number, symbol in enumerate(file.symbols):
            if symbol.section in self._offsets:
                addresses[number] = defined[symbol.name] = base + self._offsets[symbol.section] + symbol.offset
            elif symbol.section == elf.UNDEFINED and symbol.name:
                addresses[number] = _find_in_process(symbol.name)
        for number, address in addresses.items():
            _STUB.pack_into(image, self._stubs + _STUB.size * number, _JUMPS[file.machine], address)

        for section, offset, kind, number, addend in file.relocations():
            symbol, stub = file.symbols[number], base + self._stubs + _STUB.size * number
            if number not in addresses:
                raise UnsupportedError(f"the code can't be linked: the symbol {symbol.name!r} has no address")
            if kind in _THROUGH_GOT:
                target = stub + _SLOT
            elif kind in _CALLS and symbol.section == elf.UNDEFINED:
                target = stub
            else:
                target = addresses[number]
            place = self._offsets[section] + offset
            (word,) = struct.unpack_from("<I", image, place)
            struct.pack_into("<I", image, place, relocated(word, kind, base + place, target + addend))
        return defined


class Image:
    """Objects in memory, for as long as this lives."""

    def __init__(self, files: Sequence[bytes]) -> None:
        objects, size = [], 0
        for data in files:
            objects.append(PlacedObject(data, size))
            size = objects[-1].end
        self._memory, image = SYSTEM.code_memory(size), bytearray(size)
        self.addresses: dict[str, int] = {}
        for each in objects:
            self.addresses |= each.link(image, self._memory.address)
        self._memory.fill(image)
