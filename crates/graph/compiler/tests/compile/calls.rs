//! What the passes and the buffer plan make of a callee's aliases and effects.

use ferrox_device_model::Target;
use ferrox_ir::{Alias, Builder, Callee, Donation, ElementType, Foreign, Module, Op, Signature, TensorType};
use ferrox_ir::{Literal, Value, Values, region};
use ferrox_program::{Program, SequentialThunk, ThunkKind};
use itertools::Itertools;

const IN_PLACE: [Alias; 1] = [Alias { operand: 0, result: 0 }];

fn vector() -> TensorType {
    TensorType::new(ElementType::F32, &[1024])
}

/// A function from `operands` vectors to `results` of them.
fn foreign(name: &str, operands: usize, results: usize, aliases: &[Alias]) -> Foreign {
    let signature = Signature { operands: vec![vector(); operands], results: vec![vector(); results] };
    Foreign { aliases: aliases.into(), ..Foreign::new(name, signature) }
}

fn call(b: &mut Builder, foreign: Foreign, operands: &[Value]) -> Values {
    b.push(Callee::Foreign(foreign).into(), operands)
}

/// Calls a function that overwrites its first operand.
fn update(b: &mut Builder, operands: &[Value]) -> Value {
    call(b, foreign("update", operands.len(), 1, &IN_PLACE), operands)[0]
}

fn effect(b: &mut Builder, name: &str, operands: &[Value], results: usize) -> Values {
    call(b, Foreign { effect: Some(0), ..foreign(name, operands.len(), results, &[]) }, operands)
}

/// The program of one vector, which is allocation `a0`.
fn compile(target: &Target, donation: Donation, build: impl FnOnce(&mut Builder, Value) -> Vec<Value>) -> Program {
    let (mut b, parameters) = Builder::with_parameters([vector()]);
    let results = build(&mut b, parameters[0]);
    let module = Module {
        name: "f".into(),
        main: b.finish(&results),
        donations: vec![donation],
        formats: Default::default(),
        partitioning: None,
    };
    let program = ferrox_compiler::compile(&module, target).unwrap();
    program.check().unwrap();
    program
}

/// Its thunks as they are printed, without their numbers.
fn thunks(donation: Donation, build: impl FnOnce(&mut Builder, Value) -> Vec<Value>) -> Vec<String> {
    let text = compile(&Target::h100(), donation, build).root.to_text(0);
    text.lines().map(|line| line.split_once(": ").unwrap().1.replace("routine custom-call ", "")).collect()
}

/// The names of the foreign functions, in the order in which they run.
fn executed(sequence: &SequentialThunk) -> Vec<&str> {
    let names = sequence.thunks.iter().flat_map(|thunk| match &thunk.kind {
        ThunkKind::Call { callee: Callee::Foreign(foreign), .. } => vec![foreign.name.as_str()],
        ThunkKind::Repeat { count, body } => executed(body).repeat(*count as usize),
        _ => Vec::new(),
    });
    names.collect()
}

#[test]
fn an_operand_that_is_not_needed_again_is_overwritten_where_it_lies() {
    let twice = |b: &mut Builder, x| {
        let once = update(b, &[x]);
        vec![update(b, &[once])]
    };
    assert_eq!(thunks(Donation::Donated, twice), [r#""update" (a0, a0)"#; 2]);
    assert_eq!(
        thunks(Donation::Kept, twice),
        ["copy 4096 bytes, a0 to a1", r#""update" (a1, a1)"#, r#""update" (a1, a1)"#]
    );
}

#[test]
fn an_operand_that_lives_on_is_copied_first() {
    let returned = thunks(Donation::Donated, |b, x| vec![x, update(b, &[x])]);
    assert_eq!(returned, ["copy 4096 bytes, a0 to a1", r#""update" (a1, a1)"#]);
    let passed_twice = thunks(Donation::Donated, |b, x| vec![update(b, &[x, x])]);
    assert_eq!(passed_twice, ["copy 4096 bytes, a0 to a2", r#""update" (a2, a0, a2)"#, "copy 4096 bytes, a2 to a0"]);
    let constant = thunks(Donation::Kept, |b, _| {
        let constant = b.constant(Literal::from_f64(vector(), (0..1024).map(f64::from)));
        vec![update(b, &[constant])]
    });
    assert_eq!(constant, ["copy 4096 bytes, a2 to a1", r#""update" (a1, a1)"#]);
}

#[test]
fn only_the_aliased_result_shares_an_address() {
    let plan = thunks(Donation::Kept, |b, x| {
        call(b, foreign("f", 2, 2, &[Alias { operand: 0, result: 1 }]), &[x, x]).into_vec()
    });
    assert_eq!(plan, ["copy 4096 bytes, a0 to a2", r#""f" (a2, a0, a1, a2)"#]);
}

#[test]
fn a_slice_is_read_where_it_lies_but_never_overwritten_there() {
    let program = compile(&Target::h100(), Donation::Kept, |b, x| {
        let signature =
            Signature { operands: vec![vector()], results: vec![TensorType::new(ElementType::F32, &[2048])] };
        let whole = call(b, Foreign::new("make", signature), &[x])[0];
        let halves = [0, 1024].map(|start| b.slice_axis(whole, 0, start, start + 1024));
        vec![whole, update(b, &halves)]
    });
    let slices = program.root.thunks.last().unwrap().slices();
    assert_eq!(slices.iter().join(" "), "a2 a1+4096 a2");
}

#[test]
fn a_loop_updates_its_carry_without_a_copy() {
    let body = region([vector()], |b, carries| [update(b, carries)][..].into());
    let plan = thunks(Donation::Donated, |b, x| b.push(Op::Repeat { count: 1000, body }, &[x]).into_vec());
    assert!(plan[0].starts_with("repeat"), "{plan:?}");
    assert_eq!(plan[1..].iter().dedup().collect_vec(), [r#""update" (a0, a0)"#]);
}

#[test]
fn calls_with_effects_are_never_merged_dropped_or_reordered() {
    for target in [Target::h100(), Target::cpu()] {
        let program = compile(&target, Donation::Kept, |b, x| {
            let [first, second] = [(); 2].map(|()| call(b, foreign("pure", 1, 1, &[]), &[x])[0]);
            call(b, foreign("unused", 1, 1, &[]), &[x]);
            let square = b.mul(first, second);
            effect(b, "log", &[square], 0);
            effect(b, "tick", &[], 0);
            effect(b, "draw", &[x], 1);
            let drawn = effect(b, "draw", &[x], 1)[0];
            let body = region([vector()], |b, carries| {
                effect(b, "step", &[], 0);
                [b.mul(carries[0], carries[0])][..].into()
            });
            b.push(Op::Repeat { count: 1000, body }, &[x]);
            vec![drawn]
        });
        let expected = [&["pure", "log", "tick", "draw", "draw"][..], &["step"; 1000]].concat();
        assert_eq!(executed(&program.root), expected, "{}", target.name);
    }
}

#[test]
fn aliases_must_pair_distinct_arrays_of_one_type() {
    let is_sound = |foreign| Callee::Foreign(foreign).signature().is_some();
    let aliased = |pairs: &[[usize; 2]]| {
        foreign("f", 2, 2, &pairs.iter().map(|&[operand, result]| Alias { operand, result }).collect_vec())
    };
    assert!(is_sound(aliased(&[[0, 1], [1, 0]])));
    for pairs in [&[[2, 0]][..], &[[0, 2]], &[[0, 0], [0, 1]], &[[0, 0], [1, 0]]] {
        assert!(!is_sound(aliased(pairs)), "{pairs:?}");
    }
    let mut resized = aliased(&[[0, 0]]);
    resized.declared.results[0].dims[0] = 1;
    assert!(!is_sound(resized));
}
