//! The unit through its public interface. Opcodes and layouts are spelled out again here, so as to share none.

mod products;
mod published;
mod refusals;

use hmx_sim::{Capabilities, Doubt, Operation, Refusal, Unit, Word};

const BASE: u32 = 0xFE00_0000;
const ACTIVATIONS: u32 = BASE;
const WEIGHTS: u32 = BASE + 0x2_0000;
const BIAS: u32 = BASE + 0x4_0000;
const OUTPUT: u32 = BASE + 0x4_0800;

const ACTIVATION_HF: u32 = 0x9200_41E4;
const ACTIVATION_HF_DEEP: u32 = 0x9200_41E2;
const ACTIVATION_HF_SINGLE: u32 = 0x9200_41F8;
const ACTIVATION_UB: u32 = 0x9200_41EC;
const ACTIVATION_UB_DEEP: u32 = 0x9200_41E0;
const WEIGHT_HF: u32 = 0x9202_E3EF;
const WEIGHT_HF_DEEP: u32 = 0x9202_E3F4;
const WEIGHT_B: u32 = 0x9202_E3E0;
const WEIGHT_B_DEEP: u32 = 0x9202_E3E8;
const WEIGHT_N: u32 = 0x9202_E3E1;
const LOAD_BIAS: u32 = 0x9200_C3FE;
const CLEAR: u32 = 0xA6E0_C011;
const CLEAR_HF: u32 = 0xA6E0_C013;
const STORE_HF: u32 = 0xA6E0_E104;
const STORE_SAT_UB: u32 = 0xA6E0_C104;
const STORE_SAT_UH_JOINED: u32 = 0xA6E0_E10A;
const CVT_UB: u32 = 0xA6E0_D710;
const CVT_HF: u32 = 0xA6E0_DA10;
const STORE_CVT: u32 = 0xA6E0_C118;

const ONE: u16 = 0x3C00;

type Outcome = Result<Option<Doubt>, Refusal>;

struct Rig {
    capabilities: Capabilities,
    unit: Unit,
    vtcm: Vec<u8>,
}

impl Rig {
    /// Just locked.
    fn fresh(capabilities: Capabilities) -> Self {
        Self { capabilities, unit: Unit::new(capabilities), vtcm: vec![0; 8 << 20] }
    }

    /// With cleared accumulators and a scale of 1.0.
    fn new(version: u32) -> Self {
        let mut rig = Self::fresh(Capabilities { version, float: true });
        rig.must(CLEAR, 0);
        rig.must(CLEAR_HF, 0);
        rig.bias(0, |_| ONE.into());
        rig
    }

    fn plan(&self, words: &[[u32; 3]]) -> Result<Operation, Refusal> {
        let words: Vec<Word> = words.iter().map(|&[word, rs, rt]| Word { word, rs, rt }).collect();
        Operation::plan(self.capabilities, &words, BASE..BASE + self.vtcm.len() as u32)
    }

    fn packet(&mut self, words: &[[u32; 3]]) -> Outcome {
        self.unit.execute(&self.plan(words)?, &mut self.vtcm)
    }

    fn run(&mut self, word: u32, rs: u32) -> Outcome {
        self.packet(&[[word, rs, 0]])
    }

    #[track_caller]
    fn must(&mut self, word: u32, rs: u32) {
        assert_eq!(self.run(word, rs), Ok(None));
    }

    fn write(&mut self, address: u32, bytes: &[u8]) {
        self.vtcm[(address - BASE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn fill(&mut self, address: u32, half: u16, bytes: usize) {
        self.write(address, &half.to_le_bytes().repeat(bytes / 2));
    }

    fn bias(&mut self, set: u32, column: impl Fn(usize) -> u64) {
        for n in 0..32 {
            self.write(BIAS + 4 * n as u32, &column(n).to_le_bytes()[..4]);
            self.write(BIAS + 128 + 4 * n as u32, &column(n).to_le_bytes()[4..]);
        }
        self.must(LOAD_BIAS, BIAS | set);
    }

    fn output(&self) -> &[u8] {
        &self.vtcm[(OUTPUT - BASE) as usize..][..2048]
    }

    fn output_half(&self, row: usize, column: usize) -> u16 {
        u16::from_le_bytes(self.output().as_chunks().0[half_index(row, column)])
    }

    /// Adds 32 to every float cell.
    fn multiply_ones(&mut self) -> Outcome {
        self.fill(ACTIVATIONS, ONE, 2048);
        self.fill(WEIGHTS, ONE, 2048);
        self.packet(&[[ACTIVATION_HF, ACTIVATIONS, 2047], [WEIGHT_HF, WEIGHTS, 2047]])
    }
}

/// The index of an fp16 among tiles of activations (row, channel) or of weights (channel, column).
fn half_index(major: usize, minor: usize) -> usize {
    major / 2 * 64 + minor * 2 + major % 2
}
