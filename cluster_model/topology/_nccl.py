"""A server from the XML that NCCL and RCCL read (NCCL_TOPO_FILE) and dump (NCCL_TOPO_DUMP_FILE)."""

import re
from collections import Counter
from fractions import Fraction
from itertools import combinations
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from cluster_model.topology._servers import (
    A100,
    B200,
    BETWEEN_CPUS,
    H100,
    NVSWITCH,
    V100,
    Generation,
    Link,
    Server,
    duplex,
    gpu_names,
    on_nvswitch,
)
from forestcoll import TopologyError

# Prefixes of PCI class codes.
_GPU, _NIC, _CPU = "0x03", "0x02", "0x068001"
_BY_DEVICE_ID = {"0x1db": V100, "0x20b": A100, "0x233": H100, "0x290": B200}
# One physical switch, which presents itself as two levels of bridges.
_BROADCOM = ("0x1000", "0xc010")
_DEEPEST = 32


def server_from_xml(content: bytes) -> Server:
    try:
        system = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise TopologyError(f"it is not well-formed XML: {error}") from error
    if system.tag != "system":
        raise TopologyError(f"its root is <{system.tag}>, and a topology's is <system>")
    return _Reader(system).server()


class _Reader:
    def __init__(self, system: Element) -> None:
        self._system = system
        # A cloud's skeleton only says what is on the PCI bus. A dump also describes each device.
        self._is_dump = system.find(".//gpu") is not None
        gpus = sorted(filter(self._is_gpu, system.iterfind("cpu//pci")), key=_device_order)
        if not gpus:
            raise TopologyError("it has no GPU: no <gpu>, and no <pci> of class 0x03")
        for bus, count in Counter(map(_bus, gpus)).items():
            if count > 1:
                raise TopologyError(f"{count} GPUs have the bus id {bus!r}; give one server's file")
        self._gpus = dict(zip(gpus, gpu_names(len(gpus)), strict=True))
        device_id = gpus[0].get("device", "").lower()
        self._generation = _BY_DEVICE_ID.get(device_id[:5]) or _by_slot(gpus[0])
        self._counts: Counter[str] = Counter()
        self._cpu_of: dict[Element, str] = {}
        self._pcie: list[Link] = []
        self._nics: dict[str, Fraction] = {}
        self._assumed: dict[str, str] = {}

    def server(self) -> Server:
        cpus = {cpu: self._name("cpu") for cpu in self._system.findall("cpu")}
        for cpu, name in cpus.items():
            self._cpu_of |= dict.fromkeys(cpu.iter("pci"), name)
            self._descend(cpu, name, _DEEPEST)
        self._pcie += [(a, b, BETWEEN_CPUS) for a, b in combinations(cpus.values(), 2)]
        gpus = list(self._gpus.values())
        if self._is_dump:
            nvlinks = self._nvlinks()
        else:
            nvlinks = on_nvswitch(gpus, self._generation)
            self._assumed["nvlink"] = f"{self._generation.name} GPUs on an NVSwitch"
        return Server(gpus, nvlinks, self._nics, duplex(self._pcie), self._assumed)

    def _is_gpu(self, pci: Element) -> bool:
        return pci.find("gpu") is not None if self._is_dump else _is(pci, "class", _GPU)

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind] - 1}"

    def _descend(self, parent: Element, above: str, levels: int) -> None:
        if not levels:
            raise TopologyError(f"its <pci> elements nest more than {_DEEPEST} deep")
        # A socket interface hangs on the CPU itself.
        for nic in parent.findall("nic"):
            self._pcie.append((self._add_nic(nic), above, self._generation.pcie))
        for pci in parent.findall("pci"):
            if pci in self._gpus:
                name = self._gpus[pci]
            elif pci.find("nic") is not None or _is(pci, "class", _NIC):
                name = self._add_nic(pci)
            elif pci.find("pci") is None:
                continue
            else:
                inner = _model(parent) == _model(pci) == _BROADCOM
                self._descend(pci, name := above if inner else self._name("pci"), levels - 1)
            if name != above:
                self._pcie.append((name, above, _pcie_rate(pci)))

    def _add_nic(self, device: Element) -> str:
        name = self._name("nic")
        # Drivers that do not know their speed report -1.
        known = [net for net in device.iter("net") if net.get("speed", "0") not in ("0", "-1")]
        self._nics[name] = sum(_number(net, "speed") for net in known) / Fraction(8000)
        if not known:
            self._nics[name] = _by_slot(device).nic
            self._assumed["nic"] = f"NICs of {8 * self._nics[name]} Gb/s"
        return name

    def _nvlinks(self) -> list[Link]:
        by_bus = {_bus(pci): name for pci, name in self._gpus.items()}
        links = []
        for pci, name in self._gpus.items():
            for link in pci.iterfind("gpu/*"):
                if link.tag not in ("nvlink", "xgmi"):
                    continue
                rate = _number(link, "count", "1") * _link_rate(pci.findall("gpu")[0], link.tag)
                if not _is(link, "tclass", _GPU):
                    far = self._cpu_of[pci] if _is(link, "tclass", _CPU) else NVSWITCH
                    links += duplex([(name, far, rate)])
                # Each end lists its own direction. A dump also names GPUs that its job left out.
                elif (far := by_bus.get(link.get("target", "").lower(), name)) != name:
                    links.append((name, far, rate))
        return links


def _is(element: Element, attribute: str, prefix: str) -> bool:
    return element.get(attribute, "").lower().startswith(prefix)


def _bus(pci: Element) -> str:
    return pci.get("busid", "").lower()


def _model(pci: Element) -> tuple[str | None, str | None]:
    return pci.get("vendor"), pci.get("device")


def _device_order(pci: Element) -> tuple[Fraction, str]:
    gpu = pci.find("gpu")
    return Fraction(0) if gpu is None else _number(gpu, "dev", "0"), _bus(pci)


def _by_slot(pci: Element) -> Generation:
    return min(V100, A100, H100, key=lambda each: abs(each.pcie - _pcie_rate(pci)))


def _link_rate(gpu: Element, kind: str) -> int:
    if kind == "xgmi":
        return 64 if re.match("(gfx)?9[45]", gpu.get("gcn", "")) else 50
    version = int(_number(gpu, "sm", "80"))
    return 50 if version >= 100 else {60: 20, 86: 14}.get(version, 25)


def _pcie_rate(pci: Element) -> Fraction:
    """A virtual machine hides speed and width; NCCL then takes sixteen lanes at 8 GT/s."""
    speed = _number(pci, "link_speed", "8") or Fraction(8)
    # The first two generations spend a fifth of their transfers on coding.
    return (_number(pci, "link_width", "16") or 16) * speed / (8 if speed >= 8 else 10)


def _number(element: Element, attribute: str, unknown: str = "") -> Fraction:
    text = element.get(attribute, "").strip()
    text = unknown if not text or text.startswith("Unknown") else text
    if found := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *(GT/s.*)?", text):
        return Fraction(found[1])
    which = element.get("busid") or element.get("target") or element.get("name") or ""
    raise TopologyError(
        f"<{element.tag}> {which!r}: {attribute} is {text!r}, not a positive number"
    )
