//! Any function of a byte, as a table.

use serde::{Deserialize, Serialize};
#[cfg(target_arch = "x86_64")]
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Isa, Kernel, Operands, Result};

/// Operands: the result for each of the 256 codes, some codes, and their results.
#[derive(Debug, Serialize, Deserialize)]
pub struct LookUp;

impl Kernel for LookUp {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let table: &[u8; 256] = operands.read(0).first_chunk().expect("the table has an entry for each byte");
        let codes = operands.read::<u8>(1);
        let results = operands.write::<u8>(2);
        // AVX-512 has twice the lanes but half the ports for shuffles, so it uses the same code.
        let done = match if cpu.target().isa == Isa::Avx512 { Cpu::new(Isa::Avx2)? } else { cpu } {
            #[cfg(target_arch = "x86_64")]
            Cpu::Avx2(simd) => simd.enable(
                #[inline(always)]
                || by_shuffles(simd, table, codes, results),
            ),
            _ => 0,
        };
        codes[done..].iter().zip(&mut results[done..]).for_each(|(&code, result)| *result = table[usize::from(code)]);
        Ok(())
    }
}

/// Looks up all whole vectors, and gives their bytes. It takes a quarter of the time of a load for each code.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn by_shuffles(simd: tilewright_runtime::simd::Avx2, table: &[u8; 256], codes: &[u8], results: &mut [u8]) -> usize {
    // Each half of the table as rows of 16, of which each holds what must be flipped in the one before.
    let mut flips = *table;
    for code in (16..128).chain(128 + 16..256) {
        flips[code] ^= table[code - 16];
    }
    let [lower, upper]: [[[u8; 16]; 8]; 2] = bytemuck::cast(flips);
    let (vectors, rest) = codes.as_chunks::<32>();
    for (&codes, results) in vectors.iter().zip(results.as_chunks_mut::<32>().0) {
        let codes = bytemuck::cast(codes);
        let moved = simd.bits_xor(codes, simd.splat_bits(0x8080_8080));
        *results = bytemuck::cast(simd.bits_or(simd.fold_rows(&lower, codes), simd.fold_rows(&upper, moved)));
    }
    codes.len() - rest.len()
}
