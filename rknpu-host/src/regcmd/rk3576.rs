//! The RK3576's product of int8 into int32. Its words and its weights are as on the RK3588, but its registers are not.
//!
//! No manual names them. The names here say what boards have shown each to do, and a `_MODE` is a word whose bits nobody
//! has told apart.

use super::fields::{Field, Map, Register, Values, registers};
use super::stage::{Affine, BURST_OF_16, OutputStage, Sum};
use super::stream::{Dialect, Task};
use super::{Addresses, Form, Matmul};
use crate::Result;
use std::ops::RangeInclusive;

registers! {
    0x1004 S_POINTER { CNA_POINTER 5:0 }
    0x100c CONV_CON1 {}
    0x1010 CONV_CON2 { BUFFERING_MODE 31:0 }
    0x1014 CONV_CON3 { Y_STRIDE 5:3, X_STRIDE 2:0 }
    0x1018 FORMAT { FEATURE_FORMAT 31:0 }
    0x101c WEIGHT_SIZE0 { WEIGHT_BYTES 31:0 }
    0x1020 WEIGHT_SIZE1 { BYTES_PER_KERNEL 31:0 }
    0x1024 WEIGHT_SIZE2 { KERNEL_SIDES 31:16, LAST_KERNEL 15:0 }
    0x1028 DATA_SIZE0 { ALL_ENTRIES 31:16, IN_CHANNEL 15:0 }
    0x102c DATA_SIZE1 { IN_WIDTH 31:16, IN_HEIGHT 15:0 }
    0x1030 DATA_SIZE2 { KERNEL_PAIR_BYTES 31:16, OUT_WIDTH 15:0 }
    0x1034 DATA_SIZE3 { LAST_POSITION 31:0 }
    0x1038 WEIGHT_CON { WEIGHT_MODE 31:0 }
    0x103c CBUF_CON1 { DATA_ENTRIES 31:16 }
    0x1040 CBUF_CON0 { CBUF_ENABLE 28:28, MORE_ENTRIES 27:16 }
    0x1044 CBUF_CON2 { LINE_WIDTH 31:16, LINE_ENTRIES 15:0 }
    0x1048 CVT_CON0 { DATA_SIGNED 3:3, CVT_TYPE 1:1, CVT_BYPASS 0:0 }
    0x104c CVT_CON1 { CVT_SCALE1 31:16, CVT_SCALE0 15:0 }
    0x1050 CVT_CON2 { CVT_SCALE3 31:16, CVT_SCALE2 15:0 }
    0x1054 CVT_OFFSET0 {} 0x1058 CVT_OFFSET1 {} 0x105c CVT_OFFSET2 {} 0x1060 UNNAMED_1060 {} 0x1064 UNNAMED_1064 {}
    0x1068 UNNAMED_1068 {} 0x106c UNNAMED_106C {} 0x1070 UNNAMED_1070 {} 0x1074 UNNAMED_1074 {}
    0x1078 DMA_SIZE0 { DMA_WIDTH 31:16, DMA_HEIGHT 15:0 }
    0x107c DMA_SIZE1 { DMA_CHANNEL 15:0 }
    0x1080 PAD_CON0 {}
    0x1084 PAD_CON1 { PAD_VALUE 31:0 }
    0x1088 FEATURE_DATA_ADDR { A_ADDRESS 31:0 }
    0x108c DMA_CON0 { WEIGHT_BURST 19:16, DATA_BURST 3:0 }
    0x1090 DMA_CON1 { LINE_STRIDE 31:0 }
    0x1094 DMA_CON2 { SURF_STRIDE 31:0 }
    0x1098 DMA_CON3 { SURF_ATOMS 31:0 }
    0x109c UNNAMED_109C {} 0x1100 DCOMP_CTRL {} 0x1104 DCOMP_REGNUM {}
    0x1110 DCOMP_ADDR0 { B_ADDRESS 31:0 }
    0x1140 DCOMP_AMOUNT0 {} 0x1144 DCOMP_AMOUNT1 {}
    0x118c PLANE_SIZE { PLANE_WIDTH_1 31:16, PLANE_WIDTH_0 15:0 }

    0x3004 S_POINTER { CORE_POINTER 5:0 }
    0x3018 MISC_CFG { CORE_MODE 31:0 }
    0x301c DATAOUT_SIZE_0 { CORE_HEIGHT 31:16, CORE_WIDTH 15:0 }
    0x3020 DATAOUT_SIZE_1 { CORE_CHANNEL 15:0 }
    0x3024 CLIP_TRUNCATE {}

    0x4004 S_POINTER { DPU_POINTER 5:0 }
    0x400c FEATURE_MODE_CFG { DPU_MODE 31:0 }
    0x4010 DATA_FORMAT { OUT_PRECISION 31:29, DPU_IN_PRECISION 28:26, DPU_PROC_PRECISION 2:0 }
    0x4014 OFFSET_PEND {}
    0x4018 DST_BASE_ADDR { C_ADDRESS 31:0 }
    0x401c DST_SURF_STRIDE { DST_SURF_ATOMS 31:0 }
    0x4020 DATA_CUBE_WIDTH { CUBE_WIDTH 15:0 }
    0x4024 DATA_CUBE_HEIGHT { CUBE_HEIGHT 15:0 }
    0x4028 UNNAMED_4028 {}
    0x402c DATA_CUBE_CHANNEL { CUBE_CHANNEL 15:0 }
    0x4030 WDMA_SIZE_0 { WDMA_CHANNEL 31:16, WDMA_MODE 15:0 }
    0x4034 WDMA_SIZE_1 { WDMA_HEIGHT 31:16, WDMA_WIDTH 15:0 }
    0x4038 OUT_CFG { OUT_MODE 31:0 }
    0x403c UNNAMED_403C {}
    0x4044 BS_ALU_CFG { BS_ALU_MODE 31:0 }
    0x4048 BS_CLAMP_0 { MIN_0 31:0 } 0x404c BS_CLAMP_1 { MAX_0 31:0 }
    0x4050 BS_CFG { BS_MODE 31:0 }
    0x4058 BS_CLAMP_2 { MIN_1 31:0 } 0x405c BS_CLAMP_3 { MAX_1 31:0 }
    0x4060 BN_CFG { BN_MODE 31:0 }
    0x406c BN_CLAMP_0 { MIN_2 31:0 } 0x4070 BN_CLAMP_1 { MAX_2 31:0 }
    0x4074 BN_CLAMP_2 { MIN_3 31:0 } 0x4078 BN_CLAMP_3 { MAX_3 31:0 }
    0x407c EW_CFG { EW_MODE 31:0 }
    0x4080 EW_CVT_OFFSET_VALUE {}
    0x4084 EW_CVT_SCALE_VALUE { EW_SCALE 15:0 }
    0x4088 EW_CLAMP_0 { MIN_4 31:0 } 0x408c EW_CLAMP_1 { MAX_4 31:0 }
    0x4090 UNNAMED_4090 {} 0x4094 UNNAMED_4094 {} 0x409c UNNAMED_409C {}
    0x40a4 OUT_CLAMP_0 { MIN_5 31:0 } 0x40a8 OUT_CLAMP_1 { MAX_5 31:0 }
    0x40ac OUT_CVT_OFFSET { OUT_OFFSET 31:0 }
    0x40b0 OUT_CVT_SCALE { OUT_SCALE 15:0 }
    0x40b4 OUT_CVT_SHIFT { OUT_SHIFT 11:0 }
    0x40b8 SURFACE_ADD { GROUP_GAP 31:0 }
    0x40bc UNNAMED_40BC {}
    0x40c0 UNNAMED_40C0 { FIRST_WRITER_MODE 31:0 }
    0x40c8 UNNAMED_40C8 {} 0x40cc UNNAMED_40CC {}
    0x40d0 UNNAMED_40D0 { SECOND_WRITER_MODE 31:0 }
    0x4100 LUT_4100 {} 0x4104 LUT_4104 {} 0x4108 LUT_4108 {} 0x410c LUT_410C {} 0x4110 LUT_4110 {} 0x4114 LUT_4114 {}
    0x4118 LUT_4118 {} 0x411c LUT_411C {} 0x4120 LUT_4120 {} 0x4130 LUT_4130 {} 0x4140 LUT_4140 {} 0x4144 LUT_4144 {}
    0x4148 LUT_4148 {} 0x414c LUT_414C {} 0x4150 LUT_4150 {} 0x4154 LUT_4154 {} 0x4160 LUT_4160 {} 0x4170 LUT_4170 {}
    0x4174 LUT_4174 {} 0x4184 LUT_4184 {} 0x4188 LUT_4188 {} 0x418c LUT_418C {} 0x4190 LUT_4190 {} 0x4194 LUT_4194 {}

    0x5004 S_POINTER { RDMA_POINTER 5:0 }
    0x500c DATA_CUBE_WIDTH { RDMA_WIDTH 15:0 }
    0x5010 DATA_CUBE_HEIGHT { RDMA_HEIGHT 15:0 }
    0x5014 DATA_CUBE_CHANNEL { RDMA_CHANNEL 15:0 }
    0x5018 SRC_BASE_ADDR {}
    0x501c BRDMA_CFG { BS_READ_MODE 31:0 }
    0x5020 BS_BASE_ADDR { BS_ADDRESS 31:0 }
    0x5024 BS_BASE_ADDR1 { SHIFT_ADDRESS 31:0 }
    0x5028 NRDMA_CFG {} 0x502c BN_BASE_ADDR {} 0x5030 UNNAMED_5030 {}
    0x5034 ERDMA_CFG { EW_READ_MODE 31:0 }
    0x5038 EW_BASE_ADDR {} 0x5040 EW_SURF_STRIDE {}
    0x5044 FEATURE_MODE_CFG { RDMA_MODE 31:0 }
    0x5048 SRC_DMA_CFG {} 0x504c SURF_NOTCH {} 0x5064 PAD_CFG {} 0x506c EW_SURF_NOTCH {}
    0x5078 UNNAMED_5078 {} 0x507c UNNAMED_507C {}
}

/// The registers that a program starts with. Unlike an RK3588's, it writes every block's pointer itself.
pub const EARLY: [u16; 5] =
    [CNA_POINTER.offset, CORE_POINTER.offset, WEIGHT_MODE.offset, DPU_POINTER.offset, RDMA_POINTER.offset];

/// The rows that boards have run in one task, beside a single one, and the most columns of such a task.
pub const ROWS: RangeInclusive<usize> = 4..=120;
pub const TALL_COLUMNS: usize = 128;
/// The most columns and the greatest depth that boards have run with a single row.
pub const MAX_COLUMNS: usize = 8192;
pub const MAX_DEPTH: usize = 4096;
/// The entries of 64 bytes that A can have.
pub const ENTRIES: usize = 4096;

/// Each column's bias, zero-point term and multiplier.
pub const COLUMN_BYTES: usize = Affine::CHANNEL_BYTES;
/// Those of the shifts, which follow the coefficients, and what the NPU has been seen to read beyond, with a margin.
const BYTES_AFTER_COLUMNS: usize = 64 + (64 << 10);

/// The bytes that a task of so many columns may read at its coefficients.
pub fn coefficient_bytes(columns: usize) -> usize {
    COLUMN_BYTES * columns + BYTES_AFTER_COLUMNS
}

/// Writes coefficients and shifts that leave each sum as it is. A narrower task uses the last of them.
pub fn fill_coefficients(columns: usize, memory: &mut [u8]) {
    let (coefficients, rest) = memory.split_at_mut(COLUMN_BYTES * columns);
    coefficients.copy_from_slice(&Affine::pack(&vec![(0, 1); columns]));
    rest.fill(0);
}

/// Which atom of C, in a task of `rows` rows, holds the four sums that are atom number `atom` of a row.
///
/// Each 32 columns are a group. Its two halves of each row, row after row, fill two runs of four surfaces.
pub fn place_of(rows: usize, row: usize, atom: usize) -> usize {
    let group = atom / 8;
    let half = atom % 8 / 4;
    let surface = atom % 4;
    let turn = 2 * row + half;
    (8 * group + 4 * (turn / rows) + surface) * rows + turn % rows
}

fn line_entries(product: &Matmul) -> usize {
    (product.plane().0 * product.k).div_ceil(super::ENTRY_BYTES)
}

/// Refuses a product that RK3576 boards get wrong, or have not been seen to run.
pub fn check_hazards(product: &Matmul) -> Result<()> {
    let &Matmul { m, k, n, .. } = product;
    let entries = line_entries(product) * product.plane().1;
    if k > MAX_DEPTH {
        product.refuse(format_args!("int32 sums are established on the RK3576 up to K = {MAX_DEPTH}"))
    } else if entries > ENTRIES {
        product.refuse(format_args!("A takes {entries} entries, and beyond {ENTRIES} the RK3576 is silently wrong"))
    } else if m > 1 && !ROWS.contains(&m) {
        product.refuse(format_args!("int32 sums are established on the RK3576 for one row, and for {ROWS:?}"))
    } else if m > 1 && n > TALL_COLUMNS {
        product.refuse(format_args!("several rows of over {TALL_COLUMNS} int32 sums are not established on the RK3576"))
    } else {
        Ok(())
    }
}

/// The register values of a product. Fails for one that boards get wrong, or have not been seen to run.
pub fn task(product: &Matmul) -> Result<Task> {
    if !matches!(product.form, Form::Cube | Form::Fold) {
        return product.refuse("only cube and fold form are established on the RK3576");
    } else if (product.sum, product.stage, product.banks) != (Sum::Int32, OutputStage::PLAIN, None) {
        return product.refuse("only plain int32 sums, with no split of the banks, are established on the RK3576");
    }
    check_hazards(product)?;
    let mut values = Values::zeros(&MAP);
    set_sizes(product, &mut values)?;
    set_modes(&mut values)?;
    let Addresses { a, b, c } = product.addresses;
    for (field, address) in [(A_ADDRESS, a), (B_ADDRESS, b), (C_ADDRESS, c), (BS_ADDRESS, product.coefficients)] {
        values.set(&[field], address as usize)?;
    }
    // The shifts follow the columns' coefficients.
    values.set(&[SHIFT_ADDRESS], product.coefficients as usize + COLUMN_BYTES * product.n)?;
    Ok(Task::new(values, Dialect::Rk3576))
}

/// Sets all that depends on the shape. Most sizes are a count less one, and strides count atoms of 16 bytes. The operands
/// are int8, so a kernel has `k` bytes.
fn set_sizes(product: &Matmul, v: &mut Values) -> Result<()> {
    let &Matmul { m, k, n, .. } = product;
    let (width, height) = product.plane();
    v.set(&[IN_WIDTH, OUT_WIDTH, DMA_WIDTH, PLANE_WIDTH_0, PLANE_WIDTH_1, CORE_WIDTH], width - 1)?;
    v.set(&[CUBE_WIDTH, WDMA_WIDTH, RDMA_WIDTH], width - 1)?;
    v.set(&[IN_HEIGHT, DMA_HEIGHT, CORE_HEIGHT, CUBE_HEIGHT, WDMA_HEIGHT, RDMA_HEIGHT], height - 1)?;
    v.set(&[LAST_POSITION], m - 1)?;
    v.set(&[IN_CHANNEL, DMA_CHANNEL], k - 1)?;
    v.set(&[LAST_KERNEL, CORE_CHANNEL, CUBE_CHANNEL, WDMA_CHANNEL, RDMA_CHANNEL], n - 1)?;
    v.set(&[BYTES_PER_KERNEL], k)?;
    v.set(&[KERNEL_PAIR_BYTES], 2 * k)?;
    v.set(&[WEIGHT_BYTES], k * n)?;

    v.set(&[DATA_ENTRIES, LINE_ENTRIES], line_entries(product))?;
    v.set(&[ALL_ENTRIES], line_entries(product) * height)?;
    v.set(&[LINE_WIDTH], width)?;
    // The CNA takes lines in fours.
    v.set(&[LINE_STRIDE], 4 * width)?;
    v.set(&[SURF_STRIDE, DST_SURF_ATOMS], m)?;
    // The programs that boards have run round this one up. Why is not known.
    v.set(&[SURF_ATOMS], m.next_multiple_of(4))?;
    // The gap between kernel groups in C. Boards have run only this value for a dense C of int32.
    v.set(&[GROUP_GAP], 3 * m)
}

/// Sets all that does not depend on the shape. Scales of 1 and clamps at the ends of int32 leave the sums as they are.
///
/// No manual covers these registers, and nobody has told the bits of the `_MODE` words apart. So the two lists have the
/// whole values with which boards have run int8 into int32.
fn set_modes(v: &mut Values) -> Result<()> {
    v.set(&[CNA_POINTER, CORE_POINTER, DPU_POINTER, RDMA_POINTER], super::stage::ALTERNATE_SETS)?;
    v.set(&[X_STRIDE, Y_STRIDE, CBUF_ENABLE, DATA_SIGNED, CVT_TYPE, CVT_BYPASS], 1)?;
    v.set(&[CVT_SCALE0, CVT_SCALE1, CVT_SCALE2, CVT_SCALE3, EW_SCALE, OUT_SCALE], 1)?;
    v.set(&[WEIGHT_BURST, DATA_BURST], BURST_OF_16)?;
    v.set(&[MIN_0, MIN_1, MIN_2, MIN_3, MIN_4, MIN_5], i32::MIN as u32 as usize)?;
    v.set(&[MAX_0, MAX_1, MAX_2, MAX_3, MAX_4, MAX_5], i32::MAX as usize)?;
    let of_int8 = [
        (BUFFERING_MODE, 0xfff),
        (FEATURE_FORMAT, 0x4000_0404),
        (WEIGHT_MODE, 7),
        (CORE_MODE, 0x1000_0001),
        (DPU_MODE, 0x4000_0004),
        (BN_MODE, 0x903),
        (EW_MODE, 0x0100_41c1),
        (FIRST_WRITER_MODE, 0x0444_0100),
        (SECOND_WRITER_MODE, 0x0040_ffff),
        (BS_READ_MODE, 0x710),
        (EW_READ_MODE, 0x41),
        (RDMA_MODE, 0x4000_0010),
    ];
    // The six fields of this second list make the output int32, and go together. With only some of the six, part of C is
    // missing, and no later job writes anything until the NPU has powered down.
    let of_wide_output = [
        (OUT_PRECISION, 5),
        (DPU_PROC_PRECISION, 2),
        (WDMA_MODE, 0x310),
        (OUT_MODE, 0x53),
        (BS_ALU_MODE, 2),
        (BS_MODE, 0x2_3333),
    ];
    of_int8.into_iter().chain(of_wide_output).try_for_each(|(field, value)| v.set(&[field], value))
}

/// Reads a product from an RK3576's register values, in which sizes are a count less one. So a height of 0 is a single
/// line, which is fold form.
///
/// It looks only at the fields in which products differ. The caller must check all others, by comparing them with those
/// that the result would set.
pub fn read(v: &Values) -> Matmul {
    let [a, b, c] = [A_ADDRESS, B_ADDRESS, C_ADDRESS].map(|field| v.get(field) as u32);
    Matmul {
        form: if v.get(IN_HEIGHT) == 0 { Form::Fold } else { Form::Cube },
        addresses: Addresses { a, b, c },
        // The address of each column's bias and multiplier, which this chip always reads.
        coefficients: v.get(BS_ADDRESS) as u32,
        ..Matmul::rk3576(v.get(LAST_POSITION) + 1, v.get(IN_CHANNEL) + 1, v.get(LAST_KERNEL) + 1)
    }
}

/// Takes over another program's choice where working ones differ. Nothing is padded, so the value for that is free.
pub fn follow(task: &mut Task, found: &Values) -> Result<()> {
    task.values.set(&[PAD_VALUE], found.get(PAD_VALUE))
}
