use ferrox_device_model::Target;
use ferrox_program::Program;

use crate::{after, after_for, compile};

fn place(result: &str, operand: &str, kind: &str, ty: &str) -> String {
    let attributes = format!(r#"{{mhlo.frontend_attributes = {{_xla_buffer_placement = "{kind}"}}}}"#);
    format!("{result} = s.custom_call @annotate_device_placement({operand}) {attributes} : ({ty}) -> {ty}")
}

/// A scan that sends each of its states to the host, and another that reads them back from the last to the first.
fn there_and_back(steps: usize) -> String {
    let (row, stack, index) = ("tensor<1x4096xf32>", format!("tensor<{steps}x4096xf32>"), "tensor<i32>");
    let scan = |name: &str, initial: &str, body: String| {
        format!(
            "{name}:3 = s.while(%i = %zero, %h = {initial}) : {index}, {row}, {stack}
            cond {{ %goes_on = s.compare LT, %i, %steps : ({index}, {index}) -> <i1>  s.return %goes_on : <i1> }}
            do {{ %next = s.add %i, %one : {index}  {body} : {index}, {row}, {stack} }}"
        )
    };
    let forward = format!(
        "{} %new = s.dynamic_update_slice %stack, %sent, %i, %zero : ({stack}, {row}, {index}, {index}) -> {stack}
        %y = s.tanh %h : {row}  s.return %next, %y, %new",
        place("%sent", "%h", "pinned_host", row)
    );
    let backward = format!(
        "%at = s.subtract %steps, %next : {index}
        %kept = s.dynamic_slice %stack, %at, %zero, sizes = [1, 4096] : ({stack}, {index}, {index}) -> {row}
        %held:2 = s.optimization_barrier %kept, %h : {row}, {row}
        {} %y = s.multiply %back, %held#1 : {row}  s.return %next, %y, %stack",
        place("%back", "%held#0", "device", row)
    );
    format!(
        "(%x: {row}) -> {row} {{
        %zero = s.constant dense<0> : {index}  %one = s.constant dense<1> : {index}
        %steps = s.constant dense<{steps}> : {index}  %empty = s.constant dense<0.0> : {stack}
        {} {} return %b#1 : {row} }}",
        scan("%a", "%x, %stack = %empty", forward),
        scan("%b", "%a#1, %stack = %a#2", backward)
    )
}

fn annotations(program: &Program) -> Vec<&str> {
    program.root.thunks.iter().map(|thunk| &*thunk.info.annotation).collect()
}

#[test]
fn a_stack_of_offloaded_rows_exists_only_on_the_host() {
    let graph = after("offload", &there_and_back(1000));
    let counts = ["host-memory", "copy-to-host", "copy-to-device", "dynamic-"].map(|op| graph.matches(op).count());
    assert_eq!(counts, [1, 1, 1, 0], "{graph}");
    assert!(!after_for(&Target::cpu(), "offload", &there_and_back(1000)).contains("copy-to"));
}

#[test]
fn a_short_scan_sends_each_row_at_once_and_fetches_one_ahead() {
    let program = compile(&there_and_back(4));
    let [send, fetch] = ["copy-to-host", "copy-to-device"];
    let forward = [send, "tanh"].repeat(4);
    let backward = [fetch, fetch, "multiply", fetch, "multiply", fetch, "multiply", "multiply"];
    assert_eq!(annotations(&program), [&forward[..], &backward].concat(), "{program}");
    // No kernel has to wait for the transfer that starts just before it.
    for pair in program.root.thunks.windows(2).filter(|pair| pair[0].kind.callee().is_some()) {
        let mut touched = pair[0].slices().into_iter();
        assert!(touched.all(|slice| !pair[1].written(&program.kernels).contains(&slice)), "{program}");
    }
}
