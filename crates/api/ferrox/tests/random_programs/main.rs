//! Seeded random programs, compiled for each back end and compared with the interpreter.
//!
//! `FERROX_TEST_SEEDS=FIRST..END` chooses the programs of every family; a failure prints its seed and its graph.

mod attention;
mod case;
mod coverage;
mod einsum;
mod generator;
mod variation;

use std::ops::Range;

use ferrox_compiler::Options;
use ferrox_device_model::Target;
use ferrox_runtime::Device;

use crate::case::Case;
use crate::coverage::Coverage;
use crate::variation::{Variation, passes_for_selected_matmuls};

/// A kind of random program.
#[derive(Clone, Copy, Debug)]
enum Family {
    Mixed,
    Matmul,
    Pipelined,
    Convolution,
    Attention,
}

impl Family {
    const ALL: [Self; 5] = [Self::Mixed, Self::Matmul, Self::Pipelined, Self::Convolution, Self::Attention];

    fn case(self, seed: u64) -> Case {
        match self {
            Self::Mixed => generator::mixed(seed),
            Self::Matmul => generator::matmul(seed),
            Self::Pipelined => generator::pipelined(seed),
            Self::Convolution => generator::convolution(seed),
            Self::Attention => attention::attention(seed),
        }
    }

    /// How many seeds a default run takes.
    fn seeds(self) -> u64 {
        match self {
            Self::Mixed => 150,
            Self::Matmul => 40,
            Self::Pipelined => 30,
            Self::Convolution => 27,
            Self::Attention => 10,
        }
    }
}

#[test]
fn cpu_agrees_with_the_interpreter() {
    check_all(&ferrox_cpu::executor(0).unwrap(), Variation::None);
}

#[test]
fn the_simulated_gpu_agrees_on_mixed_programs() {
    check_on_simulator(Family::Mixed, ["early load"]);
}

#[test]
fn the_simulated_gpu_agrees_on_tensor_core_matmuls() {
    check_on_simulator(Family::Matmul, ["mma in Tf32", "mma in Bf16", "mma in F16"]);
}

#[test]
fn the_simulated_gpu_agrees_on_pipelined_matmuls() {
    check_on_simulator(Family::Pipelined, ["ragged rows", "ragged contraction"]);
}

#[test]
fn any_tiling_of_a_pipelined_matmul_is_right_with_wgmma() {
    let formats = ["Tf32", "Bf16", "F16", "S8", "U8", "E4m3", "E5m2"].map(|format| format!("pipelined {format}"));
    let prologues =
        ["slice", "dynamic-slice", "gather", "broadcast", "pad", "multiply"].map(|op| format!("{op} before"));
    let epilogues = ["transpose", "slice", "concatenate", "dynamic-update-slice"].map(|op| format!("{op} after"));
    let others = [
        ["TMA", "multicast", "cp.async", "full sums"],
        ["tiles of lines by lines", "tiles of lines by K", "tiles of K by lines", "tiles of K by K"],
        ["several passes", "several tiles for a block", "batches", "a size of 1"],
        ["ragged rows", "ragged contraction", "two matmuls", "in place"],
        ["segments of K", "chain in TF32", "chain in 16 bits", "half of a symmetric result"],
        ["reduction of rows", "reduction of columns", "argmax of rows", "argmax of columns"],
    ];
    let forms = formats.into_iter().chain(prologues).chain(epilogues);
    check_tilings("sm_90", 0..200, forms.chain(others.into_iter().flatten().map(String::from)));
}

#[test]
fn any_tiling_of_a_pipelined_matmul_is_right_with_mma_sync() {
    let forms = ["cp.async", "pipelined Tf32", "pipelined Bf16", "pipelined S8", "ragged rows", "ragged contraction"];
    check_tilings("sm_80", 200..240, forms);
    check_tilings("sm_89", 240..270, ["cp.async", "pipelined E4m3"]);
    check_tilings("sm_120", 270..300, ["cp.async", "pipelined E4m3"]);
}

#[test]
fn reductions_keep_their_meaning_when_they_are_split_for_an_epilogue() {
    let options = Options { passes: passes_for_selected_matmuls(), ..Options::default() };
    for (name, generate) in
        [("reductions", generator::reductions as fn(u64) -> Case), ("exponentials", generator::exponentials)]
    {
        let (seeds, mut split) = (chosen_seeds().unwrap_or(0..120), 0);
        for seed in seeds.clone() {
            let case = generate(seed);
            let [before, after] = ["merge-scatters", "split-epilogues"].map(|last| {
                let options = options.clone().ending_with(last).unwrap();
                ferrox_compiler::optimise(&case.module.main, &Target::h100(), &options).unwrap()
            });
            split += usize::from(after.value_count() > before.value_count());
            case.interpret(&after).unwrap_or_else(|reason| panic!("{name} seed {seed}: {reason}\n{before}\n{after}"));
        }
        assert!(5 * split >= seeds.count(), "only {split} {name} were split");
    }
}

#[test]
fn the_simulated_gpu_agrees_on_convolutions() {
    check_on_simulator(Family::Convolution, ["no library convolution", "mma in Tf32", "mma in Bf16"]);
}

/// Before Hopper, the library takes the convolutions with few features too.
#[test]
fn the_simulated_library_agrees_on_convolutions() {
    let device = ferrox_sim::executor_for(Target::named("sm_80").unwrap(), 0).unwrap();
    let seeds = chosen_seeds().unwrap_or(0..Family::Convolution.seeds());
    let coverage = check(&device, Variation::None, Family::Convolution, seeds);
    if chosen_seeds().is_none() {
        let routines = ["Output", "Input", "Kernel"].map(|computed| format!("library convolution for the {computed}"));
        coverage.assert_reaches(routines);
    }
}

fn separate_gradients(format: &str) -> [String; 2] {
    ["query", "key_value"].map(|matrices| format!("attention_{matrices}_gradient_kernel in {format}"))
}

#[test]
fn the_simulated_gpu_agrees_on_attention() {
    let forward = ["Tf32", "Bf16", "F16"].map(|format| format!("attention_kernel in {format}"));
    let forms = forward.into_iter().chain(separate_gradients("Tf32")).chain(separate_gradients("F16"));
    check_on_simulator(Family::Attention, forms);
}

#[test]
fn any_tiling_of_attention_is_right() {
    for (card, seeds) in [("sm_90", 10..34), ("sm_80", 34..46), ("sm_120", 46..52)] {
        let device = ferrox_sim::executor_for(Target::named(card).unwrap(), 0).unwrap();
        let coverage = check(&device, Variation::Schedules, Family::Attention, chosen_seeds().unwrap_or(seeds));
        if card == "sm_90" && chosen_seeds().is_none() {
            coverage.assert_reaches(["Bf16", "F16"].map(|format| format!("attention_gradient_kernel in {format}")));
        }
    }
}

#[test]
fn other_simulated_cards_agree_with_the_interpreter() {
    for (index, card) in (0..).zip(["sm_75", "sm_120"]) {
        let device = ferrox_sim::executor_for(Target::named(card).unwrap(), 0).unwrap();
        for family in Family::ALL {
            // Each card takes a fifth as many seeds, and new ones.
            let count = family.seeds() / 5;
            let first = family.seeds() + index * count;
            check(&device, Variation::None, family, chosen_seeds().unwrap_or(first..first + count));
        }
    }
}

#[test]
fn any_legal_schedule_gives_the_same_results() {
    check_all(&ferrox_cpu::executor(0).unwrap(), Variation::Schedules);
    check_all(&ferrox_sim::executor(0).unwrap(), Variation::Schedules);
}

#[test]
fn any_optional_rewrite_can_be_left_out() {
    check_all(&ferrox_cpu::executor(0).unwrap(), Variation::Rewrites);
    check_all(&ferrox_sim::executor(0).unwrap(), Variation::Rewrites);
}

#[test]
fn any_value_can_be_placed_in_the_hosts_memory() {
    check(&ferrox_sim::executor(0).unwrap(), Variation::Placements, Family::Mixed, chosen_seeds().unwrap_or(0..100));
}

#[test]
fn the_interpreter_runs_what_the_passes_make() {
    for (family, target) in
        Family::ALL.into_iter().flat_map(|family| [(family, Target::h100()), (family, Target::cpu())])
    {
        for seed in chosen_seeds().unwrap_or(0..family.seeds() / 2) {
            let case = family.case(seed);
            let graph = ferrox_compiler::optimise(&case.module.main, &target, &Options::default()).unwrap();
            case.interpret(&graph).unwrap_or_else(|reason| panic!("{family:?} seed {seed}: {reason}\n{graph}"));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_agrees_with_the_interpreter() {
    let device = ferrox_cuda::executor(0).unwrap();
    for variation in [Variation::None, Variation::Schedules, Variation::Rewrites] {
        check_all(&device, variation);
    }
    check(&device, Variation::Placements, Family::Mixed, chosen_seeds().unwrap_or(0..100));
    if device.target().has_tensor_cores() {
        check(&device, Variation::Tilings, Family::Pipelined, chosen_seeds().unwrap_or(0..300));
    }
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("FERROX_TEST_SEEDS").ok()?;
    let (first, end) = text.split_once("..").expect("FERROX_TEST_SEEDS is FIRST..END");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

fn check_all(device: &Device, variation: Variation) {
    for family in Family::ALL {
        let count = if variation == Variation::None { family.seeds() } else { family.seeds() / 2 };
        check(device, variation, family, chosen_seeds().unwrap_or(0..count));
    }
}

/// The default seeds must also reach each of `forms`, so that a change of a threshold cannot end their testing unseen.
#[track_caller]
fn check_on_simulator(family: Family, forms: impl IntoIterator<Item = impl Into<String>>) {
    let device = ferrox_sim::executor(0).unwrap();
    let coverage = check(&device, Variation::None, family, chosen_seeds().unwrap_or(0..family.seeds()));
    if chosen_seeds().is_none() {
        coverage.assert_reaches(forms);
    }
}

/// As [`check_on_simulator`], for pipelined matmuls with random tilings. Any change to a cost model changes what a seed
/// draws, so if a rare form is missing, up to five times as many further seeds may supply it.
#[track_caller]
fn check_tilings(card: &str, seeds: Range<u64>, forms: impl IntoIterator<Item = impl Into<String>>) {
    let device = ferrox_sim::executor_for(Target::named(card).unwrap(), 0).unwrap();
    let check = |seeds| check(&device, Variation::Tilings, Family::Pipelined, seeds);
    let mut coverage = check(chosen_seeds().unwrap_or(seeds.clone()));
    if chosen_seeds().is_none() {
        let forms: Vec<String> = forms.into_iter().map(Into::into).collect();
        for seed in (seeds.end..).take(5 * seeds.count()) {
            if !coverage.reaches(&forms) {
                coverage.include(check(seed..seed + 1));
            }
        }
        coverage.assert_reaches(forms);
    }
}

/// Compiles each program for `device`, and runs it there.
fn check(device: &Device, variation: Variation, family: Family, seeds: Range<u64>) -> Coverage {
    let (mut coverage, mut failures) = (Coverage::default(), Vec::new());
    for seed in seeds {
        let case = family.case(seed);
        let outcome =
            variation.compile(&case.module, device.target(), seed).map_err(Into::into).and_then(|(program, graph)| {
                coverage.add(&program, &graph);
                case.run(device, program)
            });
        if let Err(reason) = outcome {
            if failures.is_empty() {
                eprintln!("{}", case.module);
            }
            let Target { name, architecture, .. } = device.target();
            failures.push(format!("{family:?} seed {seed} on {}: {reason}", architecture.label(name)));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    coverage
}
