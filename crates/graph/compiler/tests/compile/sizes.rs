use crate::compile;

/// `MxN` stands for the sizes.
fn ptx(text: &str, [m, n]: [usize; 2]) -> Vec<String> {
    let program = compile(&text.replace('M', &m.to_string()).replace('N', &n.to_string()));
    program.kernels.iter().map(|kernel| kernel.ptx.clone().unwrap()).collect()
}

const CENTRE: &str = "(%x: <MxNxf32>, %mean: <Nxf32>) -> <MxNxf32> {
    %means = s.broadcast_in_dim %mean, dims = [1] : (<Nxf32>) -> <MxNxf32>
    %y = s.subtract %x, %means : <MxNxf32>
    return %y : <MxNxf32> }";

const SUM_ROWS: &str = "(%x: <MxNxf32>) -> <Mxf32> {
    %zero = s.constant dense<0.0> : <f32>
    %y = s.reduce(%x init: %zero) applies s.add across dimensions = [1] : (<MxNxf32>, <f32>) -> <Mxf32>
    return %y : <Mxf32> }";

#[test]
fn a_small_program_has_the_same_kernel_at_other_sizes() {
    for text in [CENTRE, SUM_ROWS] {
        for sizes in [[3, 11], [128, 24], [333, 333], [50, 500]] {
            assert_eq!(ptx(text, sizes), ptx(text, [200, 200]), "{sizes:?}");
        }
    }
}

#[test]
fn a_long_kernel_keeps_its_constants() {
    assert!(ptx(CENTRE, [8192, 5000])[0].contains(".v4."));
    assert_ne!(ptx(CENTRE, [8192, 5000]), ptx(CENTRE, [8192, 6000]));
}
