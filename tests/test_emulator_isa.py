"""Single instructions, against values worked out one by one. Most are ones that no kernel uses today."""

import struct
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[1]))

from emulator.assembly import EXEC, SCALARS, SCC, VCC, Fault
from emulator.isa.scalar import SCALAR
from emulator.isa.vector_table import VECTOR
from emulator.memory import GlobalMemory, LocalMemory, Memories, Region
from emulator.program import Program, decode
from emulator.waves import Machine, Waves

CDNA, RDNA = Machine(64, rdna=False), Machine(32, rdna=True)
OLD = 0xAAAABBBB
LANE = np.arange(64)


def f32(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def after(machine, code, active=-1, data=b"\0", **values):
    """Two waves that have run `code`. Registers hold OLD unless they are named in `values`, and `data` is at 4096."""
    vectors, scalars = np.full((12, 2, machine.lanes), OLD, np.uint32), np.full((2, SCALARS), OLD, np.uint32)
    scalars[:, EXEC : EXEC + 2] = active & 0xFFFFFFFF, active >> 32 & 0xFFFFFFFF
    for name, value in values.items():
        (vectors if name[0] == "v" else scalars.T)[int(name[1:])] = np.asarray(value) % 2**32
    memory = GlobalMemory([Region("data", 4096, np.frombuffer(bytearray(data), np.uint8))])
    memories = Memories(memory, LocalMemory("LDS", 2, 1024, 0xFF), LocalMemory("scratch memory", 128, 16, 0xFF))
    threads = np.arange(2 * machine.lanes).reshape(2, -1)
    waves = Waves(vectors, vectors.copy(), scalars, np.arange(2)[:, None], threads, memories)
    with np.errstate(all="ignore"):
        for line in code.split("; "):
            decode(line, machine)(waves)
    return waves


SDWA = "dst_sel:{} dst_unused:UNUSED_{} src0_sel:{} src1_sel:DWORD"


@pytest.mark.parametrize(
    ("machine", "code", "a", "b", "expected"),
    [
        (CDNA, "v_add_u16_e32 v0, v1, v2", 0x1FFFF, 2, 1),
        (RDNA, "v_add_nc_u16 v0, v1, v2", 0x1FFFF, 2, 0xAAAA0001),
        (RDNA, "v_add_nc_u16 v0.h, v1.h, v2.l", 0x1FFFF, 2, 0x0003BBBB),
        (CDNA, "v_fma_f16 v0, v1, v2, 1.0 op_sel:[1,0,0,1]", 0x40000000, 0x4200, 0x4700BBBB),
        (CDNA, "v_sub_u32_e64 v0, v1, v2 clamp", 3, 5, 0),
        (RDNA, "v_add_nc_i32 v0, v1, v2 clamp", 2**31 - 2, 5, 2**31 - 1),
        (CDNA, "v_add_f32_e64 v0, -|v1|, v2 mul:2", f32(3), f32(1), f32(-4)),
        (CDNA, "v_add_f32_e64 v0, v1, v2 clamp", f32(np.nan), 0, 0),
        (CDNA, "v_or_b32_sdwa v0, sext(v1), v2 " + SDWA.format("DWORD", "PAD", "BYTE_1"), 0x8000, 0, 0xFFFFFF80),
        (CDNA, "v_or_b32_sdwa v0, v1, v2 " + SDWA.format("BYTE_2", "PRESERVE", "WORD_1"), 0x10000, 2, 0xAA03BBBB),
        (CDNA, "v_or_b32_sdwa v0, v1, v2 " + SDWA.format("BYTE_1", "SEXT", "DWORD"), 0x80, 1, 0xFFFF8100),
        (CDNA, "v_max_f32_e32 v0, v1, v2", f32(-0.0), 0, 0),
        (CDNA, "v_min_f32_e32 v0, v1, v2", 0, f32(-0.0), f32(-0.0)),
        (CDNA, "v_med3_f32 v0, v1, v2, 4.0", f32(np.nan), f32(2), f32(2)),
        (CDNA, "v_exp_f32_e32 v0, v1", f32(-130), 0, 0),
        (CDNA, "v_log_f32_e32 v0, v1", 1, 0, f32(-np.inf)),
        (CDNA, "v_cvt_u32_f32_e32 v0, v1", f32(-3), 0, 0),
        (CDNA, "v_cvt_i32_f32_e32 v0, v1", f32(1e20), 0, 2**31 - 1),
        (CDNA, "v_cvt_pkrtz_f16_f32 v0, v1, v2", f32(1.0009), f32(-1e9), 0xFBFF3C00),
        (CDNA, "v_perm_b32 v0, v1, v2, 0x0d0c0804", 0x11223344, 0x8000, 0xFF00FF44),
        (CDNA, "v_perm_b32 v0, v1, v1, v2", 0x11223344, 0x00010203, 0x44332211),
        (CDNA, "v_alignbit_b32 v0, v1, v2, 36", 0xF, 0x10, 0xF0000001),
        (CDNA, "v_bfe_i32 v0, v1, 4, v2", 0x80, 4, 0xFFFFFFF8),
        (CDNA, "v_mul_i32_i24_e32 v0, v1, v2", 0x12FFFFFF, 5, 2**32 - 5),
        (CDNA, "v_ffbh_u32_e32 v0, v1", 0, 0, 2**32 - 1),
        (RDNA, "v_cls_i32_e32 v0, v1", 0xFFFF3333, 0, 16),
        (CDNA, "v_pk_add_f16 v0, v1, v2 op_sel:[1,0] op_sel_hi:[0,1] neg_hi:[0,1]", 0x40003C00, 0x44004200, 0xC2004500),
        (RDNA, "v_pk_lshlrev_b16 v0, 4, v1 op_sel_hi:[0,1]", 0x1234ABCD, 0, 0x2340BCD0),
        (RDNA, "v_dot2_f32_bf16 v0, v1, v2, 1.0", 0x40003F80, 0x40804040, f32(12)),
        (RDNA, "v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v0, v1", 7, 8, 7),
        (RDNA, "v_cmp_class_f32_e64 s0, v1, v2; v_cndmask_b32_e64 v0, 0, 1, s0", 0x80000001, 1 << 4, 1),
        (RDNA, "v_cmp_nlt_f32_e64 s0, v1, v2; v_cndmask_b32_e64 v0, 0, 1, s0", f32(np.nan), 0, 1),
    ],
)
def test_vector(machine, code, a, b, expected):
    assert hex(np.unique(after(machine, code, v1=a, v2=b).vectors[0]).item()) == hex(expected)


@pytest.mark.parametrize(
    ("code", "a", "b", "expected", "scc"),
    [
        ("s_add_i32 s0, s1, s2", 2**31 - 1, 1, 2**31, 1),
        ("s_add_u32 s0, s1, s2", 2**31 - 1, 1, 2**31, 0),
        ("s_sub_u32 s0, s1, s2; s_subb_u32 s0, s2, s1", 1, 5, 3, 0),
        ("s_lshl4_add_u32 s0, s1, s2", 2**28, 1, 1, 1),
        ("s_mov_b32 s0, s1; s_addk_i32 s0, 0xffff", 5, 0, 4, 0),
        ("s_cmpk_lt_u32 s1, 0xffff", 5, 0, OLD, 1),
        ("s_cmpk_lt_i32 s1, 0xffff", 5, 0, OLD, 0),
        ("s_bfe_i32 s0, s1, 0x40004", 0x80, 0, 0xFFFFFFF8, 1),
        ("s_min_i32 s0, s1, s2", -1, 1, 2**32 - 1, 1),
        ("s_cmp_eq_u32 s1, s2; s_pack_lh_b32_b16 s0, s1, s2", 0x11112222, 0x33334444, 0x33332222, 0),
        ("s_bitcmp1_b32 s1, 33; s_mov_b32 s0, s2; s_fmac_f32 s0, 2.0, s2", 2, f32(3), f32(9), 1),
    ],
)
def test_scalar(code, a, b, expected, scc):
    assert after(RDNA, code, s1=a, s2=b).scalars[1, [0, SCC]].tolist() == [expected, scc]


ALL = "row_mask:0xf bank_mask:0xf"


@pytest.mark.parametrize(
    ("machine", "code", "expected"),
    [
        (CDNA, f"v_mov_b32_dpp v0, v1 row_shl:3 {ALL}", np.where(LANE % 16 < 13, LANE + 3, OLD)),
        (CDNA, f"v_mov_b32_dpp v0, v1 row_shr:3 {ALL} bound_ctrl:1", np.where(LANE % 16 < 3, 0, LANE - 3)),
        (CDNA, f"v_mov_b32_dpp v0, v1 row_ror:1 {ALL}", np.roll(LANE.reshape(4, 16), 1, axis=1).ravel()),
        (CDNA, "v_mov_b32_dpp v0, v1 row_bcast:15 row_mask:0xa bank_mask:0xf", np.repeat([OLD, 15, OLD, 47], 16)),
        (CDNA, "v_mov_b32_dpp v0, v1 row_mirror row_mask:0xf bank_mask:0x1", np.where(LANE % 16 < 4, LANE ^ 15, OLD)),
        (CDNA, 'ds_swizzle_b32 v0, v1 offset:swizzle(BITMASK_PERM,"01pip")', LANE & 0b100111 ^ 0b01010),
        (CDNA, "v_lshlrev_b32_e32 v2, 2, v1; ds_permute_b32 v0, v2, v1 offset:4", np.roll(LANE, 1)),
        (RDNA, "v_lshlrev_b32_e32 v2, 2, v1; ds_bpermute_b32 v0, v2, v1 offset:4", np.roll(LANE[:32], -1)),
        (RDNA, "v_permlanex16_b32 v0, v1, 0x76543210, 0xfedcba98", LANE[:32] ^ 16),
        (CDNA, "v_mbcnt_lo_u32_b32 v0, -1, 0; v_mbcnt_hi_u32_b32 v0, -1, v0", LANE),
    ],
)
def test_across_lanes(machine, code, expected):
    assert after(machine, code, v1=LANE[: machine.lanes]).vectors[0, 1].tolist() == expected.tolist()


def test_inactive_lanes_are_not_written_compared_or_read():
    code = f"v_mov_b32_e32 v0, 1; v_cmp_ne_u32_e32 vcc, 0, v1; v_mov_b32_dpp v2, v1 row_shr:1 {ALL}"
    waves = after(CDNA, f"{code}; v_readfirstlane_b32 s0, v1", active=0b110 << 40, v1=LANE)
    assert waves.vectors[[0, 2], 0, 40:44].tolist() == [[OLD, 1, 1, OLD], [OLD, OLD, 41, OLD]]
    assert waves.scalars[0, [0, VCC, VCC + 1]].tolist() == [41, 0, 0b110 << 8]


def test_a_buffer_masks_by_its_length_and_faults_outside_the_tensor():
    descriptor = {"s0": 4096, "s1": 0, "s2": 0x7FFFFFFE, "data": b"\x01\x80"}
    load = "buffer_load_sbyte v0, v1, s[0:3], 0 offen"
    loaded = after(CDNA, load, v1=np.where(LANE < 2, LANE, 2**31), **descriptor).vectors[0, 0, :3]
    assert loaded.tolist() == [1, 0xFFFFFF80, 0]
    with pytest.raises(Fault, match="1 bytes at offset 2 of data, which has 2"):
        after(CDNA, load, v1=np.minimum(LANE, 2), **descriptor)


def test_scratch_memory_is_each_lanes_own():
    code = "scratch_store_b32 off, v1, off offset:12; scratch_load_d16_hi_b16 v0, off, off offset:12"
    assert after(RDNA, code, v1=LANE[:32]).vectors[0, 1].tolist() == (LANE[:32] << 16 | 0xBBBB).tolist()
    with pytest.raises(Fault, match="outside scratch memory"):
        after(RDNA, "scratch_store_b64 off, v[0:1], off offset:12")


@pytest.mark.parametrize(("unit", "table"), [("v", VECTOR), ("s", SCALAR)])
def test_every_row_writes_its_target_and_nothing_else(unit, table):
    def operand(kind, first):
        file = "s" if kind == "mask" else unit
        return f"{file}[{first}:{first + 1}]" if kind.endswith("64") else f"{file}{first}"

    sources = {f"{file}{i}": 0x3C003C00 + i for file in "vs" for i in range(4, 12)}
    before = after(RDNA, "s_mov_b32 s4, s4", **sources)
    for name, (_, outputs, inputs) in table.items():
        named = [(kind, 2 * i) for i, kind in enumerate(outputs)] + [(kind, 4 + 2 * i) for i, kind in enumerate(inputs)]
        if name.startswith("swap"):
            continue
        if unit == "v" and name.startswith(("fmac", "mac", "dot2c", "dot4c", "dot2acc")):
            named.pop()
        operands = ", ".join(operand(kind, first) for kind, first in named if kind != "scc")
        waves = after(RDNA, f"{unit}_{name} {operands}", **sources)
        target = waves.scalars[:, SCC] if outputs[0] == "scc" else waves.scalars[:, 0]
        assert ((waves.vectors[0] if unit == "v" and outputs[0] != "mask" else target) != OLD).all(), name
        assert np.array_equal(waves.vectors[4:], before.vectors[4:]), name
        assert np.array_equal(waves.scalars[:, 4:SCC], before.scalars[:, 4:SCC]), name


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("s_endpgm\n v_invented_b32 v0, v1", "unknown opcode"),
        ("buffer_load_dword v0, v1, s[0:3], 0 idxen", "unknown modifier idxen"),
        ("v_fma_legacy_f32 v0, v1, v2, v3", "unknown opcode"),
        ("v_mul_u32_u24_e64 v0, v1, v2 clamp", "24-bit product is not modelled"),
        ("v_mov_b32_e32 v0, ttmp7", "unknown operand ttmp7"),
        (".amdhsa_kernel k\n .amdhsa_float_denorm_mode_32 0\n", "float_denorm_mode_32 is not modelled"),
    ],
)
def test_what_is_not_modelled_is_a_fault(code, message):
    with pytest.raises(Fault, match=message):
        Program(code)
