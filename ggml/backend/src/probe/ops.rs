//! Proves, op by op, that a node has its sources and parameters where the backends read them.
//!
//! Each row of [`PROBES`] builds a node through ggml's own constructor, and perhaps changes it through a setter. A row whose
//! functions this ggml lacks proves nothing. One that fails leaves its op to the CPU.

use super::survive;
use super::trial::Trial;
use crate::abi::{RawTensor, precision};
use crate::ggml::{Functions, Resolver, function};
use crate::op::{Form, Forms, Number};
use crate::{Op, Result, Type};
use std::mem::transmute;

/// The address of a constructor or a setter. Its type follows from the arguments in its row.
type Function = unsafe extern "C" fn();

struct Probe {
    op: Op,
    /// The constructor, and the setter if there is one.
    functions: &'static [&'static str],
    build: unsafe fn(&mut Trial, &[Function]) -> *mut RawTensor,
}

macro_rules! inferred {
    ($argument:ident) => {
        _
    };
}

/// In a row, each argument is a method of [`Trial`].
macro_rules! probes {
    ($(
        $op:ident: $constructor:ident($($argument:ident $details:tt),*)
        $(=> $setter:ident($($setting:ident $setting_details:tt),*))? $(, with $implied:ident $implied_details:tt)?;
    )*) => {
        &[$(Probe {
            op: Op::$op,
            functions: &[stringify!($constructor) $(, stringify!($setter))?],
            // SAFETY: a row has the arguments of its functions, in the types of ggml's headers.
            build: |trial, functions| unsafe {
                let construct = transmute::<Function, unsafe extern "C" fn(_ $(, inferred!($argument))*) -> *mut RawTensor>(functions[0]);
                let node = construct(trial.context() $(, trial.$argument $details)*);
                $(
                    let set = transmute::<Function, unsafe extern "C" fn(_ $(, inferred!($setting))*)>(functions[1]);
                    set(node $(, trial.$setting $setting_details)*);
                )?
                $(trial.$implied $implied_details;)?
                node
            },
        }),*]
    };
}

/// RoPE's mode with sections, which fills the most parameters.
const SECTIONS_MODE: i32 = 8;
/// Softplus leaves an argument above 20 as it is.
const LARGE: f32 = 32.0;

static PROBES: &[Probe] = probes! {
    NONE: ggml_dup_tensor(like_square());
    VIEW: ggml_view_1d(square(0), plain(2i64), plain(4usize));
    RESHAPE: ggml_reshape_1d(square(0), plain(16i64));
    PERMUTE: ggml_permute(square(0), plain(1i32), plain(0i32), plain(2i32), plain(3i32));
    TRANSPOSE: ggml_transpose(square(0));

    MUL_MAT: ggml_mul_mat(square(0), square(1));
    MUL_MAT: ggml_mul_mat(square(0), square(1)) => ggml_mul_mat_set_prec(int(0, precision::F32));
    MUL_MAT: ggml_mul_mat(square(0), square(1)) => ggml_prec_set_acc(int(0, precision::F32));
    MUL_MAT: ggml_mul_mat(square(0), square(1)) => ggml_prec_set_src(int(3, precision::F32), plain(1i32));
    // A hint does not change the result.
    MUL_MAT: ggml_mul_mat(square(0), square(1)) => ggml_mul_mat_set_hint(int(1, 1));
    MUL_MAT_ID: ggml_mul_mat_id(square(0), square(1), ids(2, &[4]));
    MUL_MAT_ID: ggml_mul_mat_id(square(0), square(1), ids(2, &[4])) => ggml_prec_set_acc(int(0, precision::F32));
    MUL_MAT_ID: ggml_mul_mat_id(square(0), square(1), ids(2, &[4]))
        => ggml_prec_set_src(int(3, precision::F32), plain(1i32));

    FLASH_ATTN_EXT: ggml_flash_attn_ext(square(0), square(1), square(2), typed(3, Type::F16, &[4, 64]), float(0), float(1), float(2))
        => ggml_flash_attn_ext_add_sinks(floats(4, &[1]));
    FLASH_ATTN_EXT: ggml_flash_attn_ext(square(0), square(1), square(2), typed(3, Type::F16, &[4, 64]), float(0), float(1), float(2))
        => ggml_flash_attn_ext_set_prec(int(3, precision::F32));
    FLASH_ATTN_EXT: ggml_flash_attn_ext(square(0), square(1), square(2), typed(3, Type::F16, &[4, 64]), float(0), float(1), float(2))
        => ggml_prec_set_acc(int(3, precision::F32));
    // A bound on the cells that are not masked, which does not change the result either.
    FLASH_ATTN_EXT: ggml_flash_attn_ext(square(0), square(1), square(2), typed(3, Type::F16, &[4, 64]), float(0), float(1), float(2))
        => ggml_flash_attn_ext_set_n_kv_max(int(4, 3));
    FLASH_ATTN_EXT: ggml_flash_attn_ext_rows(square(0), square(1), square(2), typed(3, Type::F16, &[2, 4]), ids(5, &[2]), float(0),
        float(1), float(2));
    FLASH_ATTN_EXT: ggml_flash_attn_ext(square(0), square(1), square(2), typed(3, Type::F16, &[4, 4]), float(0), float(1), float(2))
        => ggml_flash_attn_ext_add_indexed_bias(floats(6, &[2, 1, 4]), ids(7, &[4, 4])), with int(5, 1);
    LIGHTNING_INDEXER: ggml_lightning_indexer(single(0), single(1), single(2), typed(3, Type::F16, &[1]));
    TOP_K_MASK: ggml_top_k_mask(single(0), ids(1, &[1]), single(2), ids(3, &[1]), ids(4, &[1]));
    SOFT_MAX: ggml_soft_max_ext(square(0), square(1), float(0), float(1)) => ggml_soft_max_add_sinks(floats(2, &[1]));

    ROPE: ggml_rope_multi(square(0), ids(1, &[4]), floats(2, &[2]), int(1, 4), sections(11), int(2, SECTIONS_MODE), int(4, 99),
        float(5), float(6), float(7), float(8), float(9), float(10));
    ROPE: ggml_rope_multi(square(0), ids(1, &[4]), floats(2, &[2]), int(1, 2), sections(11), int(2, SECTIONS_MODE), int(4, 99),
        float(5), float(6), float(7), float(8), float(9), float(10)) => ggml_rope_set_offset(int(15, 1));
    ROPE: ggml_rope_multi(square(0), ids(1, &[4]), floats(2, &[2]), int(1, 4), sections(11), int(2, SECTIONS_MODE), int(4, 99),
        float(5), float(6), float(7), float(8), float(9), float(10)) => ggml_rope_set_truncate(switch(3, false));
    ROPE_BACK: ggml_rope_multi_back(square(0), ids(1, &[4]), floats(2, &[2]), int(1, 4), sections(11), int(2, SECTIONS_MODE),
        int(4, 99), float(5), float(6), float(7), float(8), float(9), float(10));
    ROPE_BACK: ggml_rope_multi_back(square(0), ids(1, &[4]), floats(2, &[2]), int(1, 2), sections(11), int(2, SECTIONS_MODE),
        int(4, 99), float(5), float(6), float(7), float(8), float(9), float(10)) => ggml_rope_set_offset(int(15, 1));
    ROPE_BACK: ggml_rope_multi_back(square(0), ids(1, &[4]), floats(2, &[2]), int(1, 4), sections(11), int(2, SECTIONS_MODE),
        int(4, 99), float(5), float(6), float(7), float(8), float(9), float(10)) => ggml_rope_set_truncate(switch(3, false));

    NORM: ggml_norm(square(0), float(0));
    RMS_NORM: ggml_rms_norm(square(0), float(0));
    L2_NORM: ggml_l2_norm(square(0), float(0));

    ADD: ggml_add(square(0), square(1));
    ADD1: ggml_add1(square(0), floats(1, &[1]));
    ADD_ID: ggml_add_id(square(0), square(1), ids(2, &[4]));
    SUB: ggml_sub(square(0), square(1));
    MUL: ggml_mul(square(0), square(1));
    DIV: ggml_div(square(0), square(1));
    SCALE: ggml_scale_bias(square(0), float(0), float(1));
    CLAMP: ggml_clamp(square(0), float(0), float(1));
    LEAKY_RELU: ggml_leaky_relu(square(0), float(0), plain(false));
    SQR: ggml_sqr(square(0));
    SQRT: ggml_sqrt(square(0));
    LOG: ggml_log(square(0));
    SIN: ggml_sin(square(0));
    COS: ggml_cos(square(0));
    ARANGE: ggml_arange(float(0), float(1), float(2));
    DIAG_MASK_INF: ggml_diag_mask_inf(square(0), int(0, 2));
    DIAG_MASK_ZERO: ggml_diag_mask_zero(square(0), int(0, 2));
    FILL: ggml_fill(square(0), float(0));
    DIAG: ggml_diag(floats(0, &[4]));
    TRI: ggml_tri(square(0), int(0, 3));

    SUM: ggml_sum(square(0));
    SUM_ROWS: ggml_sum_rows(square(0));
    MEAN: ggml_mean(square(0));
    CUMSUM: ggml_cumsum(square(0));
    ARGMAX: ggml_argmax(square(0));
    ARGSORT: ggml_argsort(square(0), int(0, 1));
    TOP_K: ggml_top_k(square(0), plain(2i32));

    CPY: ggml_cpy(square(0), square(1));
    CONT: ggml_cont(square(0));
    DUP: ggml_dup(square(0));
    REPEAT: ggml_repeat(square(0), like_square());
    CONCAT: ggml_concat(square(0), square(1), int(0, 2));
    PAD: ggml_pad_ext_circular(square(0), int(0, 1), int(1, 2), int(2, 3), int(3, 4), int(4, 5), int(5, 6), int(6, 7), int(7, 8)),
        with int(8, 1);
    ROLL: ggml_roll(floats(0, &[5, 5, 5, 5]), int(0, 1), int(1, 2), int(2, 3), int(3, 4));
    GET_ROWS: ggml_get_rows(square(0), ids(1, &[2]));
    SET_ROWS: ggml_set_rows(square(2), square(0), ids(1, &[4]));
    SET: ggml_set_inplace(square(0), single(1), bytes(0, 16), bytes(1, 32), bytes(2, 64), bytes(3, 4)), with int(4, 1);
    ACC: ggml_acc_inplace(square(0), single(1), bytes(0, 16), bytes(1, 32), bytes(2, 64), bytes(3, 4)), with int(4, 1);

    IM2COL: ggml_im2col(square(0), floats(1, &[64, 64]), int(0, 2), int(1, 3), int(2, 4), int(3, 5), int(4, 6), int(5, 7),
        switch(6, true), plain(Type::F32));
    IM2COL_3D: ggml_im2col_3d(floats(0, &[1, 1, 1, 11]), floats(1, &[1, 1, 1, 11]), long(9, 11), int(0, 2), int(1, 3), int(2, 4),
        int(3, 5), int(4, 6), int(5, 7), int(6, 8), int(7, 9), int(8, 10), plain(Type::F32));
    COL2IM_1D: ggml_col2im_1d(square(0), int(0, 3), int(1, 2), int(2, 1));
    CONV_2D: ggml_conv_2d_direct(single(0), square(1), int(0, 2), int(1, 3), int(2, 4), int(3, 5), int(4, 6), int(5, 7));
    CONV_2D_DW: ggml_conv_2d_dw_direct(single(0), square(1), int(0, 2), int(1, 3), int(2, 4), int(3, 5), int(4, 6), int(5, 7));
    CONV_3D: ggml_conv_3d_direct(floats(0, &[1, 1, 1, 10 * 12]), floats(1, &[1, 1, 1, 10 * 11]), int(0, 1), int(1, 2), int(2, 3),
        int(3, 4), int(4, 5), int(5, 6), int(6, 7), int(7, 8), int(8, 9), int(9, 10), int(10, 11), int(11, 12));
    // It takes no padding, and a dilation of 1 only.
    CONV_TRANSPOSE_1D: ggml_conv_transpose_1d(square(0), floats(1, &[4]), int(0, 2), plain(0i32), int(2, 1));
    CONV_TRANSPOSE_2D: ggml_conv_transpose_2d_p0(square(0), square(1), int(0, 2));
    POOL_1D: ggml_pool_1d(square(0), int(0, 1), int(1, 2), int(2, 3), int(3, 4));
    POOL_2D: ggml_pool_2d(square(0), int(0, 1), int(1, 2), int(2, 3), int(3, 4), int(4, 5), whole_float(5, 6), whole_float(6, 7));
    UPSCALE: ggml_interpolate(square(0), plain(8i64), plain(8i64), plain(1i64), plain(1i64), int(0, 1));
    PAD_REFLECT_1D: ggml_pad_reflect_1d(square(0), int(0, 1), int(1, 2));
    GROUP_NORM: ggml_group_norm(square(0), int(0, 2), float(1));
    TIMESTEP_EMBEDDING: ggml_timestep_embedding(single(0), int(0, 2), int(1, 99));
    // It keeps the windows across and down as well.
    WIN_PART: ggml_win_part(floats(0, &[1, 3, 6]), int(2, 3)), with ints(0, &[1, 2]);
    WIN_UNPART: ggml_win_unpart(floats(0, &[1, 3, 3]), plain(2i32), plain(2i32), int(0, 3));
    GET_REL_POS: ggml_get_rel_pos(typed(0, Type::F16, &[1, 3]), plain(2i32), plain(2i32));
    ADD_REL_POS: ggml_add_rel_pos_inplace(single(0), single(1), single(2)), with int(0, 1);

    SSM_CONV: ggml_ssm_conv(square(0), square(1));
    SOLVE_TRI: ggml_solve_tri(square(0), square(1), plain(true), plain(true), plain(false));
    // Before 0.15 the state had other shapes, and the snapshots were no parameter. One element is valid in all of them.
    GATED_DELTA_NET: ggml_gated_delta_net(floats(0, &[1]), floats(1, &[1]), floats(2, &[1]), floats(3, &[1]), floats(4, &[1]),
        floats(5, &[1]), long(0, 2));
    // It keeps one snapshot and the number of pending tokens as well.
    GATED_DELTA_NET: ggml_gated_delta_net_ext(single(0), single(1), single(2), single(3), single(4), single(5), floats(6, &[1, 1, 2]),
        floats(7, &[1, 1, 2]), floats(8, &[1, 1, 4]), ids(9, &[1]), switch(2, true)), with ints(0, &[1, 2]);
    SSM_SCAN: ggml_ssm_scan(single(0), single(1), single(2), single(3), single(4), single(5), ids(6, &[1]), later_long(0, 2));
    RWKV_WKV6: ggml_rwkv_wkv6(single(0), single(1), single(2), single(3), single(4), single(5));
    RWKV_WKV7: ggml_rwkv_wkv7(single(0), single(1), single(2), single(3), single(4), single(5), single(6));
    GATED_LINEAR_ATTN: ggml_gated_linear_attn(single(0), single(1), single(2), single(3), single(4), float(0));

    DSV4_HC_PRE: ggml_dsv4_hc_pre(single(0), single(1)), with float_stored_as(0, 1.0, 1.0);
    DSV4_HC_PRE: ggml_dsv4_hc_pre_gated(single(0), single(1), float(0)), with int(1, 1);
    DSV4_HC_POST: ggml_dsv4_hc_post(single(0), single(1), single(2), single(3));
    DSV4_HC_COMB: ggml_dsv4_hc_comb(floats(0, &[24]), floats(1, &[3]), floats(2, &[24]), float(0), int(1, 2));

    ABS: ggml_abs(square(0));
    SGN: ggml_sgn(square(0));
    NEG: ggml_neg(square(0));
    STEP: ggml_step(square(0));
    TANH: ggml_tanh(square(0));
    ELU: ggml_elu(square(0));
    RELU: ggml_relu(square(0));
    SIGMOID: ggml_sigmoid(square(0));
    GELU: ggml_gelu(square(0));
    GELU_QUICK: ggml_gelu_quick(square(0));
    GELU_ERF: ggml_gelu_erf(square(0));
    SILU: ggml_silu(square(0));
    HARDSWISH: ggml_hardswish(square(0));
    HARDSIGMOID: ggml_hardsigmoid(square(0));
    EXP: ggml_exp(square(0));
    EXPM1: ggml_expm1(square(0));
    SOFTPLUS: ggml_softplus(square(0));
    // It keeps the softplus of both alphas, and adds beta, which is 3.5 here, to the first.
    XIELU: ggml_xielu(square(0), float_stored_as(1, LARGE, LARGE + 3.5), float_stored_as(2, LARGE, LARGE), float(3), float(4));
    FLOOR: ggml_floor(square(0));
    CEIL: ggml_ceil(square(0));
    ROUND: ggml_round(square(0));
    TRUNC: ggml_trunc(square(0));

    REGLU: ggml_reglu_split(square(0), square(1));
    REGLU: ggml_reglu_swapped(square(0)), with int(1, 1);
    GEGLU: ggml_geglu_split(square(0), square(1));
    GEGLU: ggml_geglu_swapped(square(0)), with int(1, 1);
    GEGLU_ERF: ggml_geglu_erf_split(square(0), square(1));
    GEGLU_ERF: ggml_geglu_erf_swapped(square(0)), with int(1, 1);
    GEGLU_QUICK: ggml_geglu_quick_split(square(0), square(1));
    GEGLU_QUICK: ggml_geglu_quick_swapped(square(0)), with int(1, 1);
    SWIGLU: ggml_swiglu_split(square(0), square(1));
    SWIGLU: ggml_swiglu_swapped(square(0)), with int(1, 1);
    SWIGLU_OAI: ggml_swiglu_oai(square(0), square(1), float(2), float(3));
    SWIGLU_CLAMP: ggml_swiglu_clamp(square(0), square(1), float(3));
};

/// Without these, no graph can be read or no work is worth taking.
const ESSENTIAL: [Op; 6] = [Op::NONE, Op::VIEW, Op::RESHAPE, Op::PERMUTE, Op::TRANSPOSE, Op::MUL_MAT];

/// The names of the constructors and setters that the probes look for.
pub(crate) fn constructors() -> impl Iterator<Item = &'static str> {
    PROBES.iter().flat_map(|probe| probe.functions).copied()
}

/// A row, with the running ggml's functions for it.
#[derive(Clone)]
struct Runnable(&'static Probe, Vec<Function>);

impl Runnable {
    /// Runs one row of `PROBES`: has ggml's constructor build a node, and checks that each argument has turned up where it is
    /// expected. It gives ggml's number for the op, and the parameters and sources that were found in their places.
    ///
    /// # Safety
    /// 1. The functions must be those of a ggml whose tensors have been probed, and the one that this row was resolved
    ///    in.
    unsafe fn run(&self, functions: &Functions) -> Result<(Number, Form)> {
        let Self(probe, found) = self;
        let mut trial = Trial::new(functions)?;
        // SAFETY: obligation 1, and they are the row's own functions.
        unsafe {
            let node = (probe.build)(&mut trial, found);
            trial.judge(probe.op, node)
        }
    }
}

/// Finds out which ops have their sources and parameters where the backends read them. Each row of `PROBES` builds one node to
/// prove that, and is run if this ggml has its functions. It fails if an [essential](ESSENTIAL) op is not proved.
///
/// # Safety
/// 1. The functions, and what `resolve` finds, must be those of a ggml whose tensors have been probed.
pub(super) unsafe fn probe(functions: Functions, resolve: Resolver) -> Result<Forms> {
    let find = |probe: &'static Probe| {
        // SAFETY: (1) is our obligation 1, and (2) a row gives each its real type before it calls it.
        let found = probe.functions.iter().map(|name| unsafe { function(resolve, name) });
        Some(Runnable(probe, found.collect::<Option<_>>()?))
    };
    let rows = Vec::from_iter(PROBES.iter().filter_map(find));
    // SAFETY: (1) is our obligation 1.
    let run = move |row: &Runnable| unsafe { row.run(&functions) };
    // `survive` runs its work on a thread, and gives an error if ggml aborts there. All rows are first tried on one.
    let all = rows.clone();
    let outcomes = survive(functions, move || Vec::from_iter(all.iter().map(run))).unwrap_or_else(|_| {
        // One of them aborts. With a thread for each, it takes no other with it.
        rows.iter().cloned().map(|row| survive(functions, move || run(&row))?).collect()
    });

    // An op's form is the parameters and sources that its rows have proved, taken together. If any of them fails, the whole op
    // is doubted, and so left to the CPU.
    let mut proved = Vec::<(Number, Form)>::new();
    let mut doubted = Vec::new();
    for (Runnable(probe, _), outcome) in rows.iter().zip(outcomes) {
        match (outcome, proved.iter_mut().find(|(_, form)| form.op == probe.op)) {
            (Ok((_, more)), Some((_, form))) => {
                form.parameters |= more.parameters;
                form.sources |= more.sources;
            }
            (Ok(first), None) => proved.push(first),
            (Err(cause), _) => doubted.push((probe.op, format!("{}: {cause}", probe.functions.join(" with ")))),
        }
    }
    proved.retain(|(_, form)| doubted.iter().all(|(op, _)| *op != form.op));

    if let Some(missing) = ESSENTIAL.into_iter().find(|&op| proved.iter().all(|(_, form)| form.op != op)) {
        let cause = doubted.iter().find(|(op, _)| *op == missing).map_or("it has no constructor", |(_, cause)| cause);
        return Err(format!("its {} is not as hexrock knows it ({cause})", missing.name()).into());
    }
    Ok(Forms::new(proved, doubted))
}
