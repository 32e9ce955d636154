//! The figures that have a goal, each as a bar from its floor.

use maud::html;

use super::figure::{Figure, rounded};

const WIDTH: f64 = 900.0;
const ROW_HEIGHT: f64 = 38.0;
const TOP: f64 = 44.0;
const FLOOR_X: f64 = 540.0;
const DOUBLING_WIDTH: f64 = 80.0;
const DOUBLINGS: std::ops::RangeInclusive<i32> = -1..=4;

fn x_of(margin: f64) -> f64 {
    let doublings = margin.log2().clamp((*DOUBLINGS.start()).into(), (*DOUBLINGS.end()).into());
    (FLOOR_X + doublings * DOUBLING_WIDTH).round()
}

pub fn draw(figures: &[Figure]) -> String {
    let rows = Vec::from_iter(
        figures.iter().filter_map(|figure| Some((figure, figure.aim?, figure.aim?.goal?))),
    );
    let bottom = TOP + ROW_HEIGHT * rows.len() as f64;
    let chart = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(bottom + 8.0) font-family="sans-serif" font-size="13" {
            rect width="100%" height="100%" fill="white" {}
            text x="8" y="18" font-weight="bold" { "Times better than the floor. ◆ marks the goal." }
            @for margin in DOUBLINGS.map(|doublings| 2f64.powi(doublings)) {
                line x1=(x_of(margin)) x2=(x_of(margin)) y1=(TOP - 4.0) y2=(bottom) stroke=(if margin == 1.0 { "#222" } else { "#ddd" }) {}
                text x=(x_of(margin)) y=(TOP - 10.0) text-anchor="middle" {
                    @if margin == 1.0 { "floor" } @else { (margin) "×" }
                }
            }
            @for (index, (figure, aim, goal)) in rows.iter().enumerate() {
                @let y = TOP + ROW_HEIGHT * index as f64;
                @let end = x_of(aim.margin(figure.ratio()));
                text x="8" y=(y + 15.0) { (figure.work) }
                text x="8" y=(y + 30.0) fill="#666" font-size="12" { (rounded(figure.ratio())) " × " (figure.peer) }
                rect x=(end.min(FLOOR_X)) y=(y + 9.0) width=((end - FLOOR_X).abs()) height="18"
                    fill=(if figure.misses_floor() { "#d1495b" } else { "#5b9bd5" }) {}
                text x=(x_of(aim.margin(*goal))) y=(y + 23.0) text-anchor="middle" { "◆" }
            }
        }
    };
    chart.into_string() + "\n"
}
