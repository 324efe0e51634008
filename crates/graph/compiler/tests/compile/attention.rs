use ferrox_device_model::{Architecture, Capability, Target};

use crate::{after, arena_bytes, compile, module};

/// Two heads of causal attention, as `jax.vjp` writes it. `<S>` is the type of the scores, and `<M>` that of a matrix.
fn program(length: usize, results: &str) -> String {
    let text = format!(
        "(%q: <M>, %k: <M>, %v: <M>, %do: <M>) -> ({types}) {{
        %s = s.dot_general %q, %k, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (<M>, <M>) -> <S>
        %scale = s.constant dense<0.125> : <S>
        %scaled = s.multiply %s, %scale : <S>
        %i = s.iota dim = 0 : <LxLxi32>
        %j = s.iota dim = 1 : <LxLxi32>
        %sees = s.compare GE, %i, %j : (<LxLxi32>, <LxLxi32>) -> <LxLxi1>
        %mask = s.broadcast_in_dim %sees, dims = [1, 2] : (<LxLxi1>) -> <2xLxLxi1>
        %never = s.constant dense<0xFF80> : <S>
        %z = s.select %mask, %scaled, %never : <2xLxLxi1>, <S>
        %least = s.constant dense<0xFF80> : <bf16>
        %zero = s.constant dense<0.0> : <bf16>
        %row_max = s.reduce(%z init: %least) applies s.maximum across dimensions = [2] : (<S>, <bf16>) -> <R>
        %m = s.broadcast_in_dim %row_max, dims = [0, 1] : (<R>) -> <S>
        %shifted = s.subtract %z, %m : <S>
        %e = s.exponential %shifted : <S>
        %total = s.reduce(%e init: %zero) applies s.add across dimensions = [2] : (<S>, <bf16>) -> <R>
        %l = s.broadcast_in_dim %total, dims = [0, 1] : (<R>) -> <S>
        %p = s.divide %e, %l : <S>
        %o = s.dot_general %p, %v, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (<S>, <M>) -> <M>
        %dv = s.dot_general %p, %do, batching_dims = [0] x [0], contracting_dims = [1] x [1] : (<S>, <M>) -> <M>
        %dp = s.dot_general %do, %v, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (<M>, <M>) -> <S>
        %pdp = s.multiply %p, %dp : <S>
        %sum = s.reduce(%pdp init: %zero) applies s.add across dimensions = [2] : (<S>, <bf16>) -> <R>
        %c = s.broadcast_in_dim %sum, dims = [0, 1] : (<R>) -> <S>
        %pc = s.multiply %p, %c : <S>
        %dz = s.subtract %pdp, %pc : <S>
        %ds = s.multiply %dz, %scale : <S>
        %dq = s.dot_general %ds, %k, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (<S>, <M>) -> <M>
        %dk = s.dot_general %ds, %q, batching_dims = [0] x [0], contracting_dims = [1] x [1] : (<S>, <M>) -> <M>
        return {results} }}",
        types = results.split_once(" : ").unwrap().1,
    );
    let text = text.replace("<M>", "<2xLx64xbf16>").replace("<S>", "<2xLxLxbf16>").replace("<R>", "<2xLxbf16>");
    text.replace("Lx", &format!("{length}x"))
}

const TRAINING: &str = "%o, %dq, %dk, %dv : <M>, <M>, <M>, <M>";

fn fused(graph: &str) -> usize {
    graph.matches("= attention").count()
}

#[test]
fn the_scale_and_the_mask_move_into_the_op() {
    insta::assert_snapshot!(after("attention", &program(256, "%o : <M>")));
}

#[test]
fn training_stores_nothing_the_size_of_the_scores() {
    let text = program(16384, TRAINING);
    let graph = after("attention", &text);
    assert_eq!((fused(&graph), graph.contains("= dot"), graph.matches(" Tiles@").count()), (3, false, 3));
    assert!(arena_bytes(&compile(&text)) < 16384 * 16384 / 8);
}

#[test]
fn scores_are_bounded_only_if_they_could_outweigh_the_mask() {
    // Minus infinity, the least bf16, a mask that the greatest elements decide, and one that needs the rows' norms.
    let bounds = ["0xFF80", "0xFF7F", "-1.0e9", "-1.0e5"].map(|filler| {
        let text = program(512, TRAINING)
            .replace("%never = s.constant dense<0xFF80>", &format!("%never = s.constant dense<{filler}>"));
        let graph = after("attention", &text);
        assert_eq!(graph.matches(" Tiles@").count(), 3);
        ["= abs", "= sqrt"].map(|op| graph.matches(op).count())
    });
    assert_eq!(bounds, [[0, 0], [0, 0], [2, 0], [0, 2]]);
}

#[test]
fn what_is_nearly_attention_is_left_alone() {
    let changes = [
        ("%l = s.broadcast_in_dim %total, dims = [0, 1]", "%l = s.broadcast_in_dim %total, dims = [0, 2]"),
        ("%dq = s.dot_general %ds, %k", "%dq = s.dot_general %ds, %v"),
        ("%p = s.divide %e, %l", "%p = s.multiply %e, %e"),
        ("%pdp = s.multiply %p, %dp", "%pdp = s.multiply %dp, %dp"),
    ];
    for (from, to) in changes {
        assert_eq!(fused(&after("attention", &program(256, TRAINING).replace(from, to))), 0, "{to}");
    }
}

#[test]
fn large_scores_that_are_stored_get_a_remark() {
    let remarks = |length| compile(&program(length, "%o, %p : <M>, <S>")).stored_scores().collect::<Vec<_>>();
    let [remark] = &remarks(4096)[..] else { panic!("one matmul has one remark") };
    assert!(remark.contains("its scores, bf16[2,4096,4096], are stored because the divide"), "{remark}");
    assert!(remarks(256).is_empty());
    assert_eq!(compile(&program(16384, TRAINING)).stored_scores().count(), 0);
}

#[test]
fn scores_that_are_wanted_or_few_are_left_alone() {
    assert_eq!(fused(&after("attention", &program(256, "%o, %p : <M>, <S>"))), 0);
    assert_eq!(fused(&after("attention", &program(64, TRAINING))), 0);
}

#[test]
fn the_cpu_loops_over_blocks_of_scores() {
    let program = ferrox_compiler::compile(&module(&program(8192, TRAINING)), &Target::cpu()).unwrap();
    // One byte for each element of the mask, where the scores would take four.
    assert!(arena_bytes(&program) < 2 * 8192 * 8192);
}

#[test]
fn it_takes_tensor_cores() {
    let gpu = |major, minor| Target { architecture: Architecture::Gpu(Capability { major, minor }), ..Target::h100() };
    let targets = [Target::cpu(), gpu(7, 5), gpu(8, 0), gpu(8, 9), gpu(12, 0)];
    let counts = targets.map(|target| fused(&crate::after_for(&target, "attention", &program(256, TRAINING))));
    assert_eq!(counts, [0, 0, 3, 3, 3]);
}
