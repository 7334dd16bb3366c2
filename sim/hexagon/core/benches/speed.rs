//! How fast the core runs typical loops, in this thread's CPU time where the system reports it.

#[path = "../tests/core/machine.rs"]
mod machine;

use hexagon_core::{Arch, CodeCache, Stop, Thread};
use machine::{BASE, Flat, assemble, config};
use std::time::Instant;

/// One 32×32 tile of a 4-bit matrix-vector product: 8 `vrmpy` and 4 float operations in 10 packets.
const TILE: &str = "
    { v0=vmem(r0+#0); r5:4=memd(r1+#0); v10=vsplat(r3) }
    { v1=vand(v0,v30); v2.ub=vlsr(v0.ub,r2); r7:6=memd(r1+#8); v0=vmem(r0+#1) }
    { v10.w+=vrmpy(v1.ub,r4.b); v3=vand(v0,v30); v4.ub=vlsr(v0.ub,r2); v0=vmem(r0+#2) }
    { v10.w+=vrmpy(v2.ub,r5.b); v1=vand(v0,v30); v2.ub=vlsr(v0.ub,r2); v0=vmem(r0+#3) }
    { v10.w+=vrmpy(v3.ub,r6.b); v5=vand(v0,v30); v6.ub=vlsr(v0.ub,r2); r9:8=memd(r1+#16) }
    { v10.w+=vrmpy(v4.ub,r7.b); v12.sf=v11.w; r11:10=memd(r1+#24) }
    { v10.w+=vrmpy(v1.ub,r8.b); v14.qf32=vadd(v14.qf32,v13.qf32) }
    { v10.w+=vrmpy(v2.ub,r9.b); v15.sf=v14.qf32 }
    { v10.w+=vrmpy(v5.ub,r10.b); v11.w+=vrmpy(v6.ub,r11.b) }
    { v13.qf32=vmpy(v12.sf,v29.sf); v11=v10 }";

const SCALAR: &str = "
    { r4=memw(r0+#0); r5=add(r5,#1); r6=asl(r5,#2) }
    { p0=cmp.gt(r4,r5); if (p0.new) r7=add(r4,r6); r8+=mpyi(r4,r5) }
    { r9=xor(r7,r8); memw(r1+#0)=r9.new }";

const PERMUTE: &str = "
    { v0=vmem(r0+#0); v3:2=vshuff(v30,v29,r2) }
    { v4.b=vlut32(v0.b,v30.b,r2); v5=vmux(q0,v2,v3) }
    { v6=valign(v4,v5,r2); v9:8.h=vmpy(v4.ub,r2.b) }
    { v7.b=vdeal(v6.b); v10.w=vdmpy(v8.h,v9.h):sat; vmem(r1+#0)=v7.new }";

fn seconds(since: Instant) -> f64 {
    let stat = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    stat.split(' ').next().and_then(|ns| ns.parse::<f64>().ok()).map_or(since.elapsed().as_secs_f64(), |ns| ns / 1e9)
}

fn main() {
    let origin = Instant::now();
    for (name, body) in [("4-bit tile", TILE), ("scalar", SCALAR), ("permutes", PERMUTE)] {
        let setup = "r2=#4\nr3=##0x0f0f0f0f\nv30=vsplat(r3)\nr3=##0x3c123456\nv29=vsplat(r3)\nr3=#-99";
        let program = assemble(&format!("{setup}\nloop0(1f,r12)\n1: {body}:endloop0"));
        for (build, cache) in [("native", CodeCache::new as fn(_) -> _), ("portable", CodeCache::portable)] {
            let (mut bus, mut thread) = (Flat::new(&program, 0x4000), Thread::new());
            bus.write(BASE + 0x1000, &(0..0x2000u32).map(|i| (i * i / 7) as u8).collect::<Vec<_>>());
            for (register, value) in [(0, BASE + 0x1000), (1, BASE + 0x2000), (12, 2_000_000)] {
                thread.set_reg(register, value);
            }
            thread.set_pc(BASE);
            let start = seconds(origin);
            assert!(matches!(thread.run(&mut cache(config(Arch::V79)), &mut bus, u64::MAX), Stop::HostCall(_)));
            let rate = thread.counters().packets as f64 / (seconds(origin) - start) / 1e6;
            println!("{name:12}{build:10}{rate:6.1} million packets/s");
        }
    }
}
