//! Prints the tables of `docs/rk3588-cost.md`: `cargo run --release -p rknpu-host --example cost`.

use rknpu_host::cost::{Estimate, Model, Shape};
use rknpu_host::{Layout, Precision, Precision::*};

fn call(model: Model, precision: Precision, m: usize, weights: &[(usize, usize)]) -> Estimate {
    let shapes: Vec<_> = weights.iter().map(|&(k, n)| Shape { m, k, n }).collect();
    model.call(precision, Some(Layout::Prefill), &shapes)
}

fn products() {
    println!(
        "| Product | Clock | Tasks | NPU | Host | Whole call | In 4 stages | NPU share of peak | Whole-call share |"
    );
    println!("|---|---:|---:|---:|---:|---:|---:|---:|---:|");
    let cases = [
        (Int8, [512, 4096, 4096], 1000),
        (Fp16, [512, 4096, 4096], 1000),
        (Fp16, [4096, 1024, 3584], 1000),
        (Fp16, [512, 3840, 4096], 1000),
        (Fp16, [512, 3840, 4096], 600),
        (Int4, [512, 4096, 4096], 1000),
        (Int4, [128, 11008, 4096], 1000),
    ];
    for (precision, [m, k, n], megahertz) in cases {
        let model = Model::new(3, megahertz * 1_000_000);
        let Estimate { npu, host, total, tasks, .. } = call(model, precision, m, &[(k, n)]);
        // Two int4 rows stand for each one of A, so the peak is that of int8.
        let peak = model.peak(if precision == Int4 { Int8 } else { precision });
        let [npu_share, share] = [npu, total].map(|time| 100.0 * Shape { m, k, n }.macs() / peak / time);
        let staged = call(model.with_stages(4), precision, m, &[(k, n)]).total * 1e3;
        let [npu, host, total] = [npu, host, total].map(|seconds| seconds * 1e3);
        println!(
            "| {precision} {m}×{k}×{n} | {megahertz} MHz | {tasks} | {npu:.2} ms | {host:.2} ms | {total:.2} ms \
             | {staged:.2} ms | {npu_share:.0}% | {share:.0}% |"
        );
    }
}

/// Qwen3-1.7B: 28 layers, 2048 wide, 16 query and 8 key heads of 128, a feed-forward width of 6144.
fn qwen3() {
    const LAYERS: f64 = 28.0;
    /// A layer's calls, as depths and columns: Q, K, V, O, gate with up, and down.
    const CALLS: [&[(usize, usize)]; 6] =
        [&[(2048, 2048)], &[(2048, 1024)], &[(2048, 1024)], &[(2048, 2048)], &[(2048, 6144); 2], &[(6144, 2048)]];
    /// Floats that the CPU reads and writes for each token and layer: four norms, RoPE, the cache, SwiGLU, two adds.
    const CPU_FLOATS: usize = 2 * (2 * 2048 + 3072) + 2 * 3072 + 2 * 2048 + 3 * 6144 + 2 * 3 * 2048;
    const CPU_BYTES_PER_SECOND: f64 = 10e9;

    println!("\n| Qwen3-1.7B | Prompt | Products | Attention | Other CPU ops | Tokens/s | In 4 stages |");
    println!("|---|---:|---:|---:|---:|---:|---:|");
    let prompts = [(Int8, 1000, 128), (Int8, 1000, 512), (Fp16, 1000, 512), (Int4, 1000, 512), (Int8, 200, 512)];
    let steps = [Fp16, Int8, Int4].map(|precision| (precision, 1000, 1));
    for (precision, megahertz, tokens) in prompts.into_iter().chain(steps) {
        let model = Model::new(3, megahertz * 1_000_000);
        let [products, staged] = [model, model.with_stages(4)].map(|model| {
            let layer: f64 = CALLS.iter().map(|weights| call(model, precision, tokens, weights).total).sum();
            LAYERS * layer + call(model, precision, 1, &[(2048, 151_936)]).total
        });
        // Scores and values, with no credit for the causal mask.
        let attention = LAYERS * 2.0 * model.cpu(Shape { m: tokens, k: 2048, n: tokens }, 0);
        let other = LAYERS * (4 * CPU_FLOATS * tokens) as f64 / CPU_BYTES_PER_SECOND;
        let [rate, staged] = [products, staged].map(|products| tokens as f64 / (products + attention + other));
        let [products, attention, other] = [products, attention, other].map(|seconds| seconds * 1e3);
        println!(
            "| {precision}, {megahertz} MHz | {tokens} | {products:.0} ms | {attention:.0} ms | {other:.0} ms \
             | {rate:.0} | {staged:.0} |"
        );
    }
}

fn swiglu() {
    println!("\n| Width, middle | Tokens | Block | Separate in fp16 | In int8 |\n|---|---:|---:|---:|---:|");
    let model = Model::new(3, 1_000_000_000);
    for ([k, n], m) in [[576, 1536], [2048, 6144]].into_iter().flat_map(|size| [16, 128, 512].map(|m| (size, m))) {
        let shape = Shape { m, k, n };
        let apart = |precision| model.swiglu_apart(precision, Layout::Prefill, shape);
        let [block, fp16, int8] = [model.swiglu(shape).total, apart(Fp16), apart(Int8)].map(|seconds| seconds * 1e3);
        println!("| {k}, {n} | {m} | {block:.2} ms | {fp16:.2} ms | {int8:.2} ms |");
    }
}

fn main() {
    swiglu();
    products();
    qwen3();
}
