use super::{noise, subjects};
use crate::{Activation, DType, Norm, NormKind, Placement, ZERO_ROW, reference};

#[test]
fn norms_match_the_reference() {
    for subject in subjects(DType::F32, 2) {
        for case @ (kind, rows, width) in [NormKind::Rms, NormKind::Layer]
            .into_iter()
            .flat_map(|kind| [(1, 1), (3, 7), (2, 64), (41, 577), (2, 4099)].map(|(rows, width)| (kind, rows, width)))
        {
            let x: Vec<f32> = noise(1, rows * width, DType::F32).iter().map(|x| 3.0 * x + 2.0).collect();
            let scale = noise(2, width, DType::F32);
            let shift = (kind == NormKind::Layer).then(|| noise(3, width, DType::F32));
            let shift_matrix = shift.as_ref().map(|shift| subject.matrix(shift, width));
            let norm = Norm { kind, epsilon: 1e-2, scale: subject.matrix(&scale, width), shift: shift_matrix };
            let mut out = subject.output(rows * width);
            subject.backend.norm(&subject.matrix(&x, width), &norm, &mut out);
            let expected = x.chunks(width).flat_map(|row| reference::norm(row, kind, 1e-2, &scale, shift.as_deref()));
            subject.assert_close(&subject.read(&out), &expected.collect::<Vec<_>>(), 2e-6, case);
        }
    }
}

#[test]
fn head_norms_touch_only_their_columns() {
    let (size, width) = (13, 50);
    for subject in subjects(DType::F32, 2) {
        for weight_rows in [1, 3] {
            let (mut expected, scale) = (noise(1, 4 * width, DType::F32), noise(2, weight_rows * size, DType::F32));
            let mut matrix = subject.matrix(&expected, width);
            let norm = Norm { kind: NormKind::Rms, epsilon: 1e-6, scale: subject.matrix(&scale, size), shift: None };
            subject.backend.norm_heads(&mut matrix, 5..44, &norm);
            for row in expected.chunks_mut(width) {
                for (head, scale) in row[5..44].chunks_mut(size).zip(scale.chunks(size).cycle()) {
                    head.copy_from_slice(&reference::norm(head, NormKind::Rms, 1e-6, scale, None));
                }
            }
            subject.assert_close(&subject.read(&matrix), &expected, 2e-6, weight_rows);
        }
    }
}

#[test]
fn group_norms_match_the_reference() {
    let (rows, groups, size) = (37, 3, 7);
    let width = groups * size;
    let (x, scale, shift) =
        (noise(1, rows * width, DType::F32), noise(2, width, DType::F32), noise(3, width, DType::F32));
    let mut expected = x.clone();
    for group in 0..groups {
        let members: Vec<usize> = (0..x.len()).filter(|index| index % width / size == group).collect();
        let pick = |values: &[f32]| members.iter().map(|index| values[index % values.len()]).collect::<Vec<_>>();
        for (&index, normed) in
            members.iter().zip(reference::norm(&pick(&x), NormKind::Layer, 1e-2, &pick(&scale), Some(&pick(&shift))))
        {
            expected[index] = reference::activate(Activation::Silu, normed);
        }
    }
    for subject in subjects(DType::F32, 2) {
        let norm = Norm {
            kind: NormKind::Layer,
            epsilon: 1e-2,
            scale: subject.matrix(&scale, width),
            shift: Some(subject.matrix(&shift, width)),
        };
        let mut out = subject.output(x.len());
        subject.backend.norm_groups(&subject.matrix(&x, width), groups, &norm, Some(Activation::Silu), &mut out);
        subject.assert_close(&subject.read(&out), &expected, 2e-6, groups);
    }
}

#[test]
fn rotation_matches_the_reference() {
    for subject in subjects(DType::F32, 2) {
        for size in [2, 20, 72, 128] {
            let (mut expected, angles) = (noise(1, 5 * 4 * size, DType::F32), noise(2, 5 * size, DType::F32));
            let mut matrix = subject.matrix(&expected, 4 * size);
            subject.backend.rotate(&mut matrix, 3, &subject.matrix(&angles, size));
            for (row, angles) in expected.chunks_mut(4 * size).zip(angles.chunks(size)) {
                row.chunks_mut(size).take(3).for_each(|head| head.copy_from_slice(&reference::rotate(head, angles)));
            }
            subject.assert_close(&subject.read(&matrix), &expected, 1e-6, size);
        }
    }
}

#[test]
fn rows_are_gathered_scattered_and_added() {
    for subject in subjects(DType::F32, 2) {
        let (backend, mut all) = (&subject.backend, subject.matrix(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 2));
        let mut two = subject.output(4);
        backend.gather_rows(&all, &[1, ZERO_ROW], &mut two);
        assert_eq!(subject.read(&two), [3.0, 4.0, 0.0, 0.0]);
        backend.gather_rows(&all, &[2, 0], &mut two);
        assert_eq!(subject.read(&two), [5.0, 6.0, 1.0, 2.0]);
        backend.scatter_rows(&two, &[1, 2], Placement::Add, &mut all);
        assert_eq!(subject.read(&all), [1.0, 2.0, 8.0, 10.0, 6.0, 8.0]);
        backend.scatter_rows(&two, &[0, 1], Placement::Replace, &mut all);
        backend.add(&subject.matrix(&[1.0; 6], 2), &mut all);
        assert_eq!(subject.read(&all), [6.0, 7.0, 2.0, 3.0, 7.0, 9.0]);
    }
}
