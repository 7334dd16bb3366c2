//! Ops by name, whatever numbers the running ggml has for them.

use crate::Refusal;
use crate::abi::RawTensor;

macro_rules! ops {
    ($($name:ident)*) => {
        /// An op that a backend can read. Each function of ggml's `UNARY` and `GLU` is an op here, as in `ggml_op_desc`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[expect(missing_docs, non_camel_case_types, reason = "the names are ggml's")]
        #[non_exhaustive]
        pub enum Op {
            $($name,)*
            /// Any other op, or a node of one of these that has something in it whose meaning is not proved.
            OTHER,
        }

        impl Op {
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::OTHER => "OTHER",
                }
            }
        }
    };
}

ops! {
    NONE VIEW RESHAPE PERMUTE TRANSPOSE
    MUL_MAT MUL_MAT_ID FLASH_ATTN_EXT SOFT_MAX ROPE ROPE_BACK NORM RMS_NORM L2_NORM
    ADD ADD1 ADD_ID SUB MUL DIV SCALE CLAMP LEAKY_RELU SQR SQRT LOG FILL DIAG TRI
    SUM SUM_ROWS CUMSUM ARGMAX ARGSORT TOP_K
    CPY CONT DUP REPEAT CONCAT PAD ROLL GET_ROWS SET_ROWS IM2COL
    SSM_CONV SOLVE_TRI GATED_DELTA_NET
    ABS SGN NEG STEP TANH ELU RELU SIGMOID GELU GELU_QUICK GELU_ERF SILU HARDSWISH HARDSIGMOID
    EXP EXPM1 SOFTPLUS XIELU FLOOR CEIL ROUND TRUNC
    REGLU GEGLU GEGLU_ERF GEGLU_QUICK SWIGLU SWIGLU_OAI SWIGLU_CLAMP
    SIN COS MEAN ARANGE DIAG_MASK_INF DIAG_MASK_ZERO SET ACC
    CONV_2D CONV_2D_DW CONV_3D CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D IM2COL_3D COL2IM_1D POOL_1D POOL_2D
    UPSCALE PAD_REFLECT_1D GROUP_NORM TIMESTEP_EMBEDDING WIN_PART WIN_UNPART GET_REL_POS ADD_REL_POS
    SSM_SCAN RWKV_WKV6 RWKV_WKV7 GATED_LINEAR_ATTN LIGHTNING_INDEXER TOP_K_MASK DSV4_HC_PRE DSV4_HC_POST DSV4_HC_COMB
}

/// What has been proved of an op.
#[derive(Clone, Copy)]
pub(crate) struct Form {
    pub op: Op,
    /// A bit for each word of the parameters, and for each source, that a probe has seen in its expected place.
    pub parameters: u16,
    pub sources: u16,
}

impl Form {
    /// The bits of a node's parameters that are not zero, and of its sources that are there, beyond the proved ones. A later
    /// ggml extends an op in just those ways.
    fn excess(self, node: &RawTensor) -> [u16; 2] {
        let add = |bits: u16, (index, is_set): (usize, bool)| bits | u16::from(is_set) << index;
        let parameters = node.op_params.iter().map(|&word| word != 0).enumerate().fold(0, add);
        let sources = node.src.iter().map(|source| !source.is_null()).enumerate().fold(0, add);
        [parameters & !self.parameters, sources & !self.sources]
    }
}

/// How ggml tells an op's nodes from others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Number {
    pub op: u8,
    /// For a unary or gated op, which has it as its first parameter.
    pub function: Option<u8>,
}

/// What is proved of one of ggml's numbers for ops.
#[derive(Clone)]
enum Entry {
    Plain(Option<Form>),
    /// By function.
    Family(Vec<Option<Form>>),
}

/// The proved ops of the running ggml.
pub(crate) struct Forms {
    by_number: Vec<Entry>,
    /// Ops that it has, and that a probe has failed on.
    pub doubted: Vec<(Op, String)>,
}

impl Forms {
    /// Makes the table from the `proved` ops, each with the number that ggml has for it and its form: the parameters and
    /// sources that the probes have found in their expected places. `doubted` has those that a probe has failed on, each with
    /// the cause.
    pub fn new(proved: impl IntoIterator<Item = (Number, Form)>, doubted: Vec<(Op, String)>) -> Self {
        const NUMBERS: usize = 1 << u8::BITS;
        let mut by_number = vec![Entry::Plain(None); NUMBERS];
        for (number, form) in proved {
            let entry = &mut by_number[usize::from(number.op)];
            // Unary ops share one number, as do gated ones. The first of them turns its entry into a table by function.
            match (number.function.map(usize::from), &mut *entry) {
                (None, _) => *entry = Entry::Plain(Some(form)),
                (Some(function), Entry::Family(forms)) => forms[function] = Some(form),
                (Some(function), Entry::Plain(_)) => {
                    *entry = Entry::Family((0..NUMBERS).map(|index| (index == function).then_some(form)).collect());
                }
            }
        }
        Self { by_number, doubted }
    }

    /// What is proved of a node's op, if anything. A unary or gated op has its function's number as its first parameter.
    fn form(&self, node: &RawTensor) -> Option<Form> {
        match self.by_number.get(node.op as usize)? {
            Entry::Plain(form) => *form,
            Entry::Family(forms) => *forms.get(usize::try_from(node.op_params[0]).ok()?)?,
        }
    }

    /// A node's op, or [`Op::OTHER`] if it has anything in it that is not proved.
    pub fn op_of(&self, node: &RawTensor) -> Op {
        self.form(node).filter(|form| form.excess(node) == [0, 0]).map_or(Op::OTHER, |form| form.op)
    }

    /// Says why a node, whose op ggml calls `name`, counts as [`Op::OTHER`] although hexrock knows that op. Either the op
    /// failed its probe, or the node has a parameter or a source that no probe has seen. For any other node it gives `None`.
    pub fn doubt(&self, node: &RawTensor, name: &str) -> Option<Refusal> {
        if self.doubted.iter().any(|(op, _)| op.name() == name) {
            return Some("this ggml has it in a form that hexrock does not know".into());
        }
        // `excess` gives a mask of the node's parameters that no probe has seen, and one of such sources. The lowest is named,
        // a source first.
        let (part, bits) = match self.form(node)?.excess(node) {
            [0, 0] => return None,
            [parameters, 0] => ("parameter", parameters),
            [_, sources] => ("source", sources),
        };
        Some(format!("hexrock does not know the meaning of its {part} {}", bits.trailing_zeros()).into())
    }
}
