//! Registers and their fields, and those of the RK3588, after chapter 36 of its manual. They are listed in the order of a program.

use crate::{Error, Result};

/// Some bits of a register.
#[derive(Clone, Copy)]
pub struct Field {
    pub name: &'static str,
    pub offset: u16,
    pub(super) low: u32,
    pub(super) width: u32,
}

impl Field {
    pub fn mask(self) -> u32 {
        u32::MAX >> (32 - self.width) << self.low
    }

    fn is_signed(self) -> bool {
        self.offset == SURF_STRIDE.offset
    }

    /// The field's value in its register's.
    pub fn of(self, register: u32) -> i64 {
        // With the field at the top, one shift down drops the bits below it, and extends any sign.
        let top = register << (32 - self.low - self.width);
        if self.is_signed() { (top as i32 >> (32 - self.width)).into() } else { (top >> (32 - self.width)).into() }
    }
}

pub struct Register {
    pub offset: u16,
    pub name: &'static str,
    pub fields: &'static [Field],
}

/// A chip's registers.
pub struct Map {
    pub registers: &'static [Register],
    /// Each one's place among those, by a quarter of its offset.
    positions: [u8; 0x6000 / 4],
}

impl Map {
    const NONE: u8 = u8::MAX;

    /// Indexes the registers by their offsets, which are multiples of 4.
    pub const fn new(registers: &'static [Register]) -> Self {
        assert!(registers.len() <= MAX_REGISTERS);
        let mut positions = [Self::NONE; _];
        let mut index = 0;
        while index < registers.len() {
            positions[registers[index].offset as usize / 4] = index as u8;
            index += 1;
        }
        Self { registers, positions }
    }

    /// A register's place in the list.
    pub fn position(&self, offset: u16) -> Option<usize> {
        let found = self.positions.get(usize::from(offset / 4));
        found.filter(|&&index| index != Self::NONE && offset.is_multiple_of(4)).map(|&index| index.into())
    }
}

/// The most that any chip has.
pub const MAX_REGISTERS: usize = 138;

macro_rules! registers {
    ($($offset:literal $register:ident { $($field:ident $high:literal:$low:literal),* })*) => {
        $($(pub const $field: Field =
            Field { name: stringify!($field), offset: $offset, low: $low, width: $high + 1 - $low };)*)*
        pub static MAP: Map =
            Map::new(&[$(Register { offset: $offset, name: stringify!($register), fields: &[$($field),*] }),*]);
    };
}
pub(super) use registers;

registers! {
    0x100c CONV_CON1 { NONALIGN_DMA 30:30, GROUP_LINE_OFF 29:29, DECONV 16:16, ARGB_IN 15:12, CNA_PROC_PRECISION 9:7,
        CNA_IN_PRECISION 6:4, CONV_MODE 3:0 }
    0x1010 CONV_CON2 { KERNEL_GROUP 23:16, FEATURE_GRAINS 13:4 }
    0x1014 CONV_CON3 { Y_STRIDE 5:3, X_STRIDE 2:0 }
    0x1020 DATA_SIZE0 { IN_WIDTH 26:16, IN_HEIGHT 10:0 }
    0x1024 DATA_SIZE1 { IN_CHANNEL_REAL 29:16, IN_CHANNELS 15:0 }
    0x1028 DATA_SIZE2 { OUT_WIDTH 10:0 }
    0x102c DATA_SIZE3 { SURF_MODE 23:22, OUT_POSITIONS 21:0 }
    0x1030 WEIGHT_SIZE0 { WEIGHT_BYTES 31:0 }
    0x1034 WEIGHT_SIZE1 { BYTES_PER_KERNEL 18:0 }
    0x1038 WEIGHT_SIZE2 { KERNEL_WIDTH 28:24, KERNEL_HEIGHT 20:16, KERNELS 13:0 }
    0x1040 CBUF_CON0 { WEIGHT_REUSE 13:13, DATA_REUSE 12:12, FC_DATA_BANK 10:8, WEIGHT_BANK 7:4, DATA_BANK 3:0 }
    0x1044 CBUF_CON1 { DATA_ENTRIES 13:0 }
    0x104c CVT_CON0 { DATA_SIGNED 3:3, CVT_ROUND 2:2, CVT_TYPE 1:1, CVT_BYPASS 0:0 }
    0x1050 CVT_CON1 { CVT_SCALE0 31:16, CVT_OFFSET0 15:0 }
    0x1054 CVT_CON2 { CVT_SCALE1 31:16, CVT_OFFSET1 15:0 }
    0x1058 CVT_CON3 { CVT_SCALE2 31:16, CVT_OFFSET2 15:0 }
    0x105c CVT_CON4 { CVT_SCALE3 31:16, CVT_OFFSET3 15:0 }
    0x1060 FC_CON0 {}
    0x1064 FC_CON1 {}
    0x1068 PAD_CON0 { PAD_LEFT 7:4, PAD_TOP 3:0 }
    0x1070 FEATURE_DATA_ADDR { A_ADDRESS 31:0 }
    0x1074 FC_CON2 {}
    0x1078 DMA_CON0 { WEIGHT_BURST 19:16, DATA_BURST 3:0 }
    0x107c DMA_CON1 { LINE_STRIDE 27:0 }
    0x1080 DMA_CON2 { SURF_STRIDE 27:0 }
    0x1084 FC_DATA_SIZE0 { DMA_WIDTH 29:16, DMA_HEIGHT 10:0 }
    0x1088 FC_DATA_SIZE1 { DMA_CHANNELS 15:0 }
    0x1100 DCOMP_CTRL {}
    0x1104 DCOMP_REGNUM {}
    0x1110 DCOMP_ADDR0 { B_ADDRESS 31:0 }
    0x1140 DCOMP_AMOUNT0 {} 0x1144 DCOMP_AMOUNT1 {} 0x1148 DCOMP_AMOUNT2 {} 0x114c DCOMP_AMOUNT3 {}
    0x1150 DCOMP_AMOUNT4 {} 0x1154 DCOMP_AMOUNT5 {} 0x1158 DCOMP_AMOUNT6 {} 0x115c DCOMP_AMOUNT7 {}
    0x1160 DCOMP_AMOUNT8 {} 0x1164 DCOMP_AMOUNT9 {} 0x1168 DCOMP_AMOUNT10 {} 0x116c DCOMP_AMOUNT11 {}
    0x1170 DCOMP_AMOUNT12 {} 0x1174 DCOMP_AMOUNT13 {} 0x1178 DCOMP_AMOUNT14 {} 0x117c DCOMP_AMOUNT15 {}
    0x1180 CVT_CON5 {}
    0x1184 PAD_CON1 { PAD_VALUE 31:0 }

    0x3010 MISC_CFG { CORE_PRECISION 10:8, DEPTHWISE 1:1, QD_EN 0:0 }
    0x3014 DATAOUT_SIZE_0 { CORE_HEIGHT 31:16, CORE_WIDTH 15:0 }
    0x3018 DATAOUT_SIZE_1 { CORE_CHANNEL 15:0 }
    0x301c CLIP_TRUNCATE { CLIP_ROUND 6:6, CLIP_SHIFT 4:0 }
    0x3030 UNNAMED_3030 {}

    0x4004 S_POINTER { DPU_POINTER 5:0 }
    0x400c FEATURE_MODE_CFG { TRANSPOSE 30:30, DPU_BURST 8:5, DPU_CONV_MODE 4:3, OUTPUT_MODE 2:1, DPU_FLYING_MODE 0:0 }
    0x4010 DATA_FORMAT { OUT_PRECISION 31:29, DPU_IN_PRECISION 28:26, EW_NEGATIVE_SHIFT 25:16, BN_NEGATIVE_SHIFT 15:10,
        BS_NEGATIVE_SHIFT 9:4, MC_SURF_OUT 3:3, DPU_PROC_PRECISION 2:0 }
    0x4014 OFFSET_PEND {}
    0x4020 DST_BASE_ADDR { C_ADDRESS 31:0 }
    0x4024 DST_SURF_STRIDE { DST_SURF_ATOMS 31:4 }
    0x4030 DATA_CUBE_WIDTH { CUBE_WIDTH 12:0 }
    0x4034 DATA_CUBE_HEIGHT { CUBE_HEIGHT 12:0 }
    0x4038 DATA_CUBE_NOTCH_ADDR { NOTCH_1 28:16, NOTCH_0 12:0 }
    0x403c DATA_CUBE_CHANNEL { CUBE_CHANNEL_REAL 28:16, CUBE_CHANNEL 12:0 }
    0x4040 BS_CFG { BS_ALU_OP 19:16, BS_ALU_FROM_MEMORY 8:8, BS_CLAMP 7:7, BS_RELU_BYPASS 6:6, BS_PRELU 5:5,
        BS_MUL_BYPASS 4:4, BS_ALU_BYPASS 1:1, BS_BYPASS 0:0 }
    0x4044 BS_ALU_CFG { BS_ALU_OPERAND 31:0 }
    0x4048 BS_MUL_CFG { BS_MULTIPLIER 31:16, BS_SHIFT 13:8, BS_SHIFT_FROM_MEMORY 1:1, BS_MUL_FROM_MEMORY 0:0 }
    0x404c BS_RELUX_CMP_VALUE {}
    0x4050 BS_OW_CFG { SIZE_E_2 10:8, SIZE_E_1 7:5, SIZE_E_0 4:2, ZERO_POINT_BYPASS 1:1, ZERO_POINT_FROM_MEMORY 0:0 }
    0x4054 BS_OW_OP { ZERO_POINT 15:0 }
    0x4058 WDMA_SIZE_0 { WDMA_CHANNEL 12:0 }
    0x405c WDMA_SIZE_1 { WDMA_HEIGHT 28:16, WDMA_WIDTH 12:0 }
    0x4060 BN_CFG { BN_ALU_OP 19:16, BN_ALU_FROM_MEMORY 8:8, BN_CLAMP 7:7, BN_RELU_BYPASS 6:6, BN_PRELU 5:5,
        BN_MUL_BYPASS 4:4, BN_ALU_BYPASS 1:1, BN_BYPASS 0:0 }
    0x4064 BN_ALU_CFG { BN_ALU_OPERAND 31:0 }
    0x4068 BN_MUL_CFG { BN_MULTIPLIER 31:16, BN_SHIFT 13:8, BN_SHIFT_FROM_MEMORY 1:1, BN_MUL_FROM_MEMORY 0:0 }
    0x406c BN_RELUX_CMP_VALUE {}
    0x4070 EW_CFG { EW_ADD_FIRST 31:31, EW_ROUND 30:30, EW_DATA_MODE 29:28, EW_DATA_SIZE 23:22, EW_ALU_OP 19:16,
        EW_CLAMP 10:10, EW_RELU_BYPASS 9:9, EW_CVT_BYPASS 8:8, EW_LUT_BYPASS 7:7, EW_FROM_MEMORY 6:6, EW_MULTIPLY 2:2,
        EW_OP_BYPASS 1:1, EW_BYPASS 0:0 }
    0x4074 EW_CVT_OFFSET_VALUE { EW_OFFSET 31:0 }
    0x4078 EW_CVT_SCALE_VALUE { EW_RESULT_SHIFT 31:22, EW_SHIFT 21:16, EW_SCALE 15:0 }
    0x407c EW_RELUX_CMP_VALUE {}
    0x4080 OUT_CVT_OFFSET { OUT_OFFSET 31:0 }
    0x4084 OUT_CVT_SCALE { FP32_TO_FP16 16:16, OUT_SCALE 15:0 }
    0x4088 OUT_CVT_SHIFT { OUT_CVT_TYPE 31:31, TIES_AWAY 30:30, MINUS_EXP 19:12, OUT_SHIFT 11:0 }
    0x4090 EW_OP_VALUE_0 {} 0x4094 EW_OP_VALUE_1 {} 0x4098 EW_OP_VALUE_2 {} 0x409c EW_OP_VALUE_3 {}
    0x40a0 EW_OP_VALUE_4 {} 0x40a4 EW_OP_VALUE_5 {} 0x40a8 EW_OP_VALUE_6 {} 0x40ac EW_OP_VALUE_7 {}
    0x40c0 SURFACE_ADD { GROUP_ATOMS 31:4 }
    0x40c4 UNNAMED_40C4 {}
    0x4100 LUT_ACCESS_CFG { LUT_WRITE 17:17, LUT_TABLE 16:16, LUT_INDEX 9:0 }
    0x4104 LUT_ACCESS_DATA { LUT_ENTRY 15:0 }
    0x4108 LUT_CFG { LUT_PRIORITIES 6:4, LUT_MUX 3:2 }
    0x410c LUT_INFO { LO_INDEX_SHIFT 23:16, LE_INDEX_SHIFT 15:8 }
    0x4110 LUT_LE_START { LE_START 31:0 } 0x4114 LUT_LE_END {} 0x4118 LUT_LO_START {} 0x411c LUT_LO_END { LO_END 31:0 }
    0x4120 LUT_LE_SLOPE_SCALE { LE_SCALE_ABOVE 31:16, LE_SCALE_BELOW 15:0 }
    0x4124 LUT_LE_SLOPE_SHIFT { LE_SHIFT_ABOVE 9:5, LE_SHIFT_BELOW 4:0 }
    0x4128 LUT_LO_SLOPE_SCALE { LO_SCALE_ABOVE 31:16, LO_SCALE_BELOW 15:0 }
    0x412c LUT_LO_SLOPE_SHIFT { LO_SHIFT_ABOVE 9:5, LO_SHIFT_BELOW 4:0 }

    0x5004 S_POINTER { RDMA_POINTER 5:0 }
    0x500c DATA_CUBE_WIDTH { RDMA_WIDTH 12:0 }
    0x5010 DATA_CUBE_HEIGHT { RDMA_HEIGHT 12:0 }
    0x5014 DATA_CUBE_CHANNEL { RDMA_CHANNEL 12:0 }
    0x5018 SRC_BASE_ADDR { SOURCE_ADDRESS 31:0 }
    0x501c BRDMA_CFG { BS_READS 4:1 }
    0x5020 BS_BASE_ADDR { BS_ADDRESS 31:0 }
    0x5028 NRDMA_CFG { BN_READS 4:1 }
    0x502c BN_BASE_ADDR { BN_ADDRESS 31:0 }
    0x5034 ERDMA_CFG { ERDMA_MODE 31:30, ERDMA_SIZE 3:2, ERDMA_DISABLE 0:0 }
    0x5038 EW_BASE_ADDR { EW_ADDRESS 31:0 }
    0x5040 EW_SURF_STRIDE { EW_SURF_BYTES 31:0 }
    0x5044 FEATURE_MODE_CFG { RDMA_IN_PRECISION 17:15, RDMA_BURST 14:11, COMB_USE 10:8, RDMA_PROC_PRECISION 7:5,
        MAIN_READ_OFF 4:4, FP16_TO_FP32 3:3, RDMA_FLYING_MODE 0:0 }
    0x5048 SRC_DMA_CFG { LINE_GAP 31:19 }
    0x504c SURF_NOTCH { SURF_GAP 31:0 }
    0x5064 PAD_CFG {}
    0x5068 WEIGHT { E_WEIGHT 31:24, N_WEIGHT 23:16, B_WEIGHT 15:8, M_WEIGHT 7:0 }
    0x506c EW_SURF_NOTCH { EW_SURF_GAP 31:0 }
}

/// The first offset of the DPU_RDMA block.
pub const RDMA: u16 = 0x5000;

/// A value for each register of a chip.
#[derive(Clone)]
pub struct Values {
    pub map: &'static Map,
    pub all: [u32; MAX_REGISTERS],
}

impl Values {
    /// For an RK3588.
    pub const ZERO: Self = Self::zeros(&MAP);

    pub const fn zeros(map: &'static Map) -> Self {
        Self { map, all: [0; _] }
    }

    pub fn register(&self, offset: u16) -> u32 {
        self.map.position(offset).map_or(0, |index| self.all[index])
    }

    /// An unsigned field's value.
    pub fn get(&self, field: Field) -> usize {
        field.of(self.register(field.offset)) as usize
    }

    /// Sets fields to one value, which must fit them all: the hardware would wrap it silently.
    pub fn set(&mut self, fields: &[Field], value: usize) -> Result<()> {
        fields.iter().try_for_each(|&field| self.set_signed(field, value.try_into().unwrap_or(i64::MAX)))
    }

    /// Sets one field, whose value may be negative if it is signed. Fails if that does not fit, or the chip lacks the
    /// register.
    pub fn set_signed(&mut self, field: Field, value: i64) -> Result<()> {
        let bits = (value as u32) << field.low & field.mask();

        // A value fits if it reads back.
        let index = self.map.position(field.offset).filter(|_| field.of(bits) == value).ok_or_else(|| {
            Error::Program(format!("{value} does not fit the {} bits of {}", field.width, field.name))
        })?;
        self.all[index] = self.all[index] & !field.mask() | bits;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_disjoint_and_take_exactly_their_range() {
        let maps = [&MAP, &crate::regcmd::rk3576::MAP];
        for (map, register) in maps.into_iter().flat_map(|map| map.registers.iter().map(move |one| (map, one))) {
            let mut used = 0;
            for &field in register.fields {
                assert_eq!(used & field.mask(), 0, "{}", field.name);
                used |= field.mask();
                let span = 1i64 << field.width;
                let least = if field.is_signed() { -span / 2 } else { 0 };
                for (value, fits) in
                    [(least - 1, false), (least, true), (least + span - 1, true), (least + span, false)]
                {
                    let mut values = Values::zeros(map);
                    assert_eq!(values.set_signed(field, value).is_ok(), fits, "{} = {value}", field.name);
                    assert_eq!(field.of(values.register(field.offset)), if fits { value } else { 0 });
                }
            }
        }
    }
}
