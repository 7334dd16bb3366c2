//! The `HTP` backend on a simulated chip.

use crate::support::ops::{Builder, assert_matches_cpu, evaluate};
use crate::support::program::LIBRARY_VARIABLE;
use ggml_backend::Type;
use hexagon_sim::{Chip, Config};
use hexrock::graph::{Backend, Context, Node, Role};
use hexrock::target::{Counters, Target, hexagon::Hexagon};
use htp_host::{Engines, Options};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub struct Rig {
    pub backend: Backend,
    target: Target,
    label: String,
}

impl Rig {
    pub fn new(chip: Chip, engines: Engines) -> Self {
        Self::with_config(Config::new(chip), engines)
    }

    pub fn with_config(config: Config, engines: Engines) -> Self {
        assert!(config.checks);
        let label = format!("{} with seed {} and {engines:?}", config.chip, config.seed);
        let mut options = Options::default();
        options.engines = engines;
        options.library_dirs.push(library_dir());
        let target = Target::new("sim:test", Hexagon::simulated(config, options, &Default::default()).unwrap());
        Self { backend: target.backend().unwrap(), target, label }
    }

    /// The weight types that the planner accepts.
    pub fn types(&self) -> Vec<Type> {
        let accepted = |&ty: &Type| {
            let context = Context::new();
            self.backend.supports(context.mul_mat(context.tensor(ty, &[256, 32]), context.tensor(Type::F32, &[256])))
        };
        hexrock_models::weight_types().unwrap().into_iter().filter(accepted).collect()
    }

    /// Calls `test` for each of those types. It goes on after a failure, so that one run shows all that is wrong.
    #[track_caller]
    pub fn for_each_type(&self, mut test: impl FnMut(Type)) {
        let fails = |&ty: &Type| catch_unwind(AssertUnwindSafe(|| test(ty))).is_err();
        let failed: Vec<_> = self.types().into_iter().filter(fails).map(Type::name).collect();
        assert!(failed.is_empty(), "{failed:?} failed on {}", self.label);
    }

    #[track_caller]
    pub fn evaluate(&self, label: &str, role: Role, build: impl for<'a> Fn(&Builder<'a>) -> Node<'a>) -> Vec<f32> {
        match evaluate(&self.backend, role, build) {
            Ok(result) => result,
            Err(error) => panic!("{label}, as {role:?}, on {}: {}", self.label, self.target.explain(error)),
        }
    }

    /// Holds a graph against the CPU, and gives what it added to the counters.
    #[track_caller]
    pub fn check(&self, label: &str, role: Role, build: impl for<'a> Fn(&Builder<'a>) -> Node<'a>) -> Counters {
        let before = self.target.counters();
        let actual = self.evaluate(label, role, &build);
        assert_matches_cpu(&format!("{label}, as {role:?}, on {}", self.label), &actual, build);
        self.target.spent_since(&before)
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.target.counters()[name]
    }
}

/// A directory with the DSP libraries: the embedded ones, unless the environment names others.
pub fn library_dir() -> std::path::PathBuf {
    let embedded = || htp_libs::unpack(env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();
    std::env::var_os(LIBRARY_VARIABLE).map_or_else(embedded, Into::into)
}

pub fn is_quantised(ty: Type) -> bool {
    ty.block_len() > 1
}
