//! Which of the compiler's special forms some compiled programs hold.

use std::collections::{BTreeSet, HashSet};

use ferrox_ir::{Callee, Graph, Op};
use ferrox_kernel_ir::{Access, Kernel, Lhs, Statement, Storage, TileStatement, WarpStatement};
use ferrox_program::{Launch, Program, Thunk, ThunkKind};

#[derive(Default)]
pub struct Coverage(BTreeSet<String>);

impl Coverage {
    /// `graph` is what the last pass left.
    pub fn add(&mut self, program: &Program, graph: &Graph) {
        let (mut convolutions, mut all_are_pipelined) = (0, true);
        program.root.for_all(&mut |thunk| match &thunk.kind {
            ThunkKind::Call { callee: Callee::Convolution(correlation), .. } => {
                self.note(format!("library convolution for the {:?}", correlation.computed));
                convolutions += 1;
            }
            ThunkKind::Kernel(launch) if !thunk.gemms().is_empty() => match &program.kernels[launch.kernel].ir {
                kernel if kernel.specialisation.is_some() => self.add_pipelined(thunk, launch, kernel),
                _ => all_are_pipelined = false,
            },
            _ => {}
        });
        self.note_if(convolutions == 0, "no library convolution");
        for kernel in program.kernels.iter().map(|kernel| &kernel.ir) {
            self.note_if(kernel.buffers.iter().any(|buffer| buffer.access == Access::EarlyRead), "early load");
            for statement in flattened(&kernel.body) {
                match statement {
                    Statement::Mma(mma) => self.note(format!("mma in {:?}", mma.input)),
                    Statement::Tile(TileStatement::Multiply(matmul)) if kernel.name.starts_with("attention") => {
                        self.note(format!("{} in {:?}", kernel.name, matmul.formats[0]));
                    }
                    _ => {}
                }
            }
        }
        for (_, node) in graph.nodes().filter(|_| all_are_pipelined) {
            if let Op::Fusion(body) = &node.op {
                self.add_neighbours(body);
            }
        }
    }

    fn add_pipelined(&mut self, thunk: &Thunk, launch: &Launch, kernel: &Kernel) {
        let (statements, gemm) = (flattened(&kernel.body), thunk.gemms()[0]);
        let is_multiply = |statement: &Statement| matches!(statement, Statement::Tile(TileStatement::Multiply(_)));
        // The first shared array holds the stages of side 0, in words unless they are raw.
        let raw = Some(kernel.shared[0].storage).filter(|&storage| storage != Storage::I32);
        let is_chain = raw.is_none() && statements.iter().any(|statement| {
            matches!(statement, Statement::Tile(TileStatement::Multiply(matmul)) if matches!(matmul.lhs, Lhs::Registers(_)))
        });
        let mut accumulators = 0;
        for statement in &statements {
            match statement {
                Statement::Tile(TileStatement::Multiply(matmul)) => {
                    let Lhs::Shared(lhs) = matmul.lhs else {
                        let format = matmul.formats[0];
                        self.note(match raw {
                            Some(storage) => format!("raw {storage:?} as {} bytes", format.bytes()),
                            None => format!("chain in {}", if format.bytes() == 2 { "16 bits" } else { "TF32" }),
                        });
                        continue;
                    };
                    let majors = [lhs, matmul.rhs].map(|tile| if tile.rows_are_k { "K" } else { "lines" });
                    self.note(format!("pipelined {:?}", matmul.formats[0]));
                    self.note(format!("tiles of {} by {}", majors[0], majors[1]));
                    self.note_if(!matmul.accumulates, "full sums");
                    accumulators += matmul.accumulator.len();
                }
                Statement::Tile(TileStatement::Copy { .. }) => self.note("cp.async"),
                Statement::Warp(WarpStatement::CopyTensor(copy)) => {
                    self.note(if copy.multicasts { "multicast" } else { "TMA" });
                }
                // A consumer's loop over its tiles waits for the staging area once in each pass.
                Statement::Loop(body)
                    if !body.iter().any(is_multiply) && flattened(body).into_iter().any(is_multiply) =>
                {
                    let waits =
                        body.iter().filter(|statement| matches!(statement, Statement::Warp(WarpStatement::Wait(..))));
                    self.note_if(waits.count() > 1 && !is_chain, "several passes");
                    let loops = body
                        .iter()
                        .filter(|inner| matches!(inner, Statement::Loop(steps) if steps.iter().any(is_multiply)));
                    self.note_if(loops.count() > 1, "segments of K");
                }
                _ => {}
            }
        }
        let one_tile_each = launch.blocks as usize * kernel.threads as usize * accumulators;
        self.note_if(
            gemm.ragged.is_none() && gemm.batch * gemm.m * gemm.n > one_tile_each,
            "several tiles for a block",
        );
        self.note_if(launch.buffers.iter().collect::<HashSet<_>>().len() < launch.buffers.len(), "in place");
        self.note_if(thunk.gemms().len() > 1 && !is_chain, "two matmuls");
        // An epilogue warp waits for a unit, for its mirror image, or for one that it skips.
        let waits = |branch: &[Statement]| branch.iter().any(|s| matches!(s, Statement::Warp(WarpStatement::Wait(..))));
        let mirrors = |statement: &&Statement| {
            let Statement::If { then, otherwise, .. } = statement else { return false };
            waits(then)
                && waits(otherwise)
                && then.iter().any(|s| matches!(s, Statement::If { then, .. } if waits(then)))
        };
        self.note_if(statements.iter().any(mirrors), "half of a symmetric result");
        self.note_if(gemm.m.min(gemm.n).min(gemm.k) == 1, "a size of 1");
        match gemm.ragged {
            Some(ragged) => self.note(format!("ragged {}", ragged.name())),
            None => self.note_if(gemm.batch > 1, "batches"),
        }
    }

    /// The ops that are fused with a pipelined matmul.
    fn add_neighbours(&mut self, fusion: &Graph) {
        let (mut before, mut after) = (HashSet::new(), HashSet::new());
        for (_, node) in fusion.nodes().rev() {
            let is_before = node.results().any(|result| before.contains(&result));
            if is_before || node.op.is_matmul() {
                before.extend(node.operands.iter().take(2).copied());
                self.note_if(is_before, format!("{} before", node.op.name()));
            }
        }
        for (_, node) in fusion.nodes() {
            let is_after = node.operands.iter().any(|operand| after.contains(operand));
            if is_after || node.op.is_matmul() {
                after.extend(node.results());
                self.note_if(is_after, format!("{} after", node.op.name()));
            }
            if is_after && let Op::Reduce { axes, .. } = &node.op {
                let minor: usize = fusion.ty(node.operands[0]).dims[axes[axes.len() - 1] + 1..].iter().product();
                let kind = if node.results().len() > 1 { "argmax" } else { "reduction" };
                self.note(format!("{kind} of {}", if minor == 1 { "rows" } else { "columns" }));
            }
        }
    }

    fn note(&mut self, form: impl Into<String>) {
        self.0.insert(form.into());
    }

    fn note_if(&mut self, holds: bool, form: impl Into<String>) {
        self.0.extend(holds.then(|| form.into()));
    }

    pub fn include(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn reaches(&self, forms: &[String]) -> bool {
        forms.iter().all(|form| self.0.contains(form))
    }

    /// Fails unless the programs hold each of `forms`.
    #[track_caller]
    pub fn assert_reaches(&self, forms: impl IntoIterator<Item = impl Into<String>>) {
        let missing: Vec<String> = forms.into_iter().map(Into::into).filter(|form| !self.0.contains(form)).collect();
        assert!(missing.is_empty(), "the seeds no longer reach {missing:?}, but only {:?}", self.0);
    }
}

/// The statements, and all those inside them.
fn flattened(statements: &[Statement]) -> Vec<&Statement> {
    let inner = statements.iter().flat_map(|statement| match statement {
        Statement::If { then, otherwise, .. } => [flattened(then), flattened(otherwise)].concat(),
        Statement::Loop(body) => flattened(body),
        _ => Vec::new(),
    });
    statements.iter().chain(inner).collect()
}
