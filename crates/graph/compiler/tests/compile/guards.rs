use crate::{compile, kinds};

const ANY_IS_LARGE: &str = "%limit = s.constant dense<1e6> : VECTOR
    %large = s.compare GT, %v, %limit : (VECTOR, VECTOR) -> <4096xi1>
    %no = s.constant dense<false> : <i1>
    %fires = s.reduce(%large init: %no) applies s.or across dimensions = [0] : (<4096xi1>, <i1>) -> <i1>";

const EVERY_HUNDREDTH: &str = "%period = s.constant dense<100> : <i32>
    %phase = s.remainder %i, %period : <i32>
    %fires = s.compare EQ, %phase, %c0 : (<i32>, <i32>) -> <i1>";

const SEND: &str = r#"%token = s.create_token : !s.token
    %sent = "s.send"(%v, %token) {channel_handle = #s.channel_handle<handle = 2, type = 2>, is_host_transfer = true}
        : (VECTOR, !s.token) -> !s.token"#;

/// A loop that sends its state to the host if `test` fires, and runs `step` in every iteration.
fn guarded(test: &str, step: &str) -> String {
    let text = format!(
        r#"(%x: VECTOR) -> VECTOR {{
        %c0 = s.constant dense<0> : <i32>
        %r:2 = s.while(%i = %c0, %v = %x) : <i32>, VECTOR
        cond {{
            %n = s.constant dense<1000> : <i32>
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        }} do {{
            {test}
            %index = s.convert %fires : (<i1>) -> <i32>
            %checked = "s.case"(%index) ({{ s.return %v : VECTOR }}, {{ {SEND}
                s.return %v : VECTOR }}) : (<i32>) -> VECTOR
            {step}
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            %square = s.multiply %checked, %checked : VECTOR
            s.return %next, %square : <i32>, VECTOR
        }}
        return %r#1 : VECTOR }}"#
    );
    text.replace("VECTOR", "<4096xf32>")
}

fn remarks(text: &str) -> Vec<String> {
    compile(text).remarks.into_iter().map(|remark| remark.text).collect()
}

#[test]
fn a_loop_that_checks_its_values_is_one_kernel_until_a_check_fails() {
    let text = guarded(ANY_IS_LARGE, "");
    assert_eq!(remarks(&text)[0], "one kernel, with 4096 slices of 1 thread, unless it calls the host");
    assert_eq!(kinds(&compile(&text))[0], "kernel");
}

#[test]
fn a_loop_that_logs_is_one_kernel_between_its_calls() {
    let expected =
        ["an inner loop runs the iterations that do not call the host", "one kernel, with 4096 slices of 1 thread"];
    assert_eq!(remarks(&guarded(EVERY_HUNDREDTH, "")), expected);
}

#[test]
fn a_loop_that_always_calls_the_host_is_left_alone() {
    let always = SEND.replace("%token", "%other").replace("%sent", "%again");
    assert_eq!(remarks(&guarded(ANY_IS_LARGE, &always))[0], "not one kernel, because it calls the host");
}
