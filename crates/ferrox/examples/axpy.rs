// Compiles a StableHLO program, and runs it on the GPU if there is one.

const PROGRAM: &str = "
func.func @main(%a: tensor<f32>, %x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %scale = stablehlo.broadcast_in_dim %a, dims = [] : (tensor<f32>) -> tensor<4xf32>
  %scaled = stablehlo.multiply %scale, %x : tensor<4xf32>
  %sum = stablehlo.add %scaled, %y : tensor<4xf32>
  return %sum : tensor<4xf32>
}";

fn main() -> ferrox::Result<()> {
    let client = ferrox::Client::new()?;
    let device = &client.devices()[0];
    let axpy = device.compile(PROGRAM)?;

    let a = device.upload(&[], &[2.0f32])?;
    let x = device.upload(&[4], &[1.0f32, 2.0, 3.0, 4.0])?;
    let y = device.upload(&[4], &[0.5f32; 4])?;
    let sum = axpy.execute([a, x, y])?[0].to_vec::<f32>()?;

    println!("{sum:?} on {}", device.name());
    assert_eq!(sum, [2.5, 4.5, 6.5, 8.5]);
    Ok(())
}
