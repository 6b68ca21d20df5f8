//! Time against jobs, as SVG.

/// A label, a colour, and points of jobs and milliseconds.
pub type Line = (&'static str, &'static str, Vec<(u32, f64)>);

pub fn render_svg(lines: &[Line]) -> String {
    let points = || lines.iter().flat_map(|line| &line.2);
    let max_job_count = f64::from(points().map(|point| point.0).max().unwrap_or(1));
    let max_millis = (points().map(|point| point.1).fold(1.0, f64::max) / 100.0).ceil() * 100.0;
    let x = |jobs: u32| 60.0 + 400.0 * f64::from(jobs) / max_job_count;
    let y = |millis: f64| 260.0 - 240.0 * millis / max_millis;
    let render_text = |x: f64, y: f64, attributes: &str, content: &str| {
        format!("<text x='{x:.0}' y='{y:.0}' {attributes}>{content}</text>\n")
    };

    let mut svg =
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 660 300' font-family='sans-serif' \
                   font-size='12'>\n<rect width='660' height='300' fill='white'/>\n"
            .to_owned();
    for millis in (0..=4).map(|quarter| max_millis * f64::from(quarter) / 4.0) {
        svg += &format!("<path d='M60 {:.0}h400' stroke='#ddd'/>\n", y(millis));
        svg += &render_text(54.0, y(millis) + 4.0, "text-anchor='end'", &format!("{millis} ms"));
    }
    for &(jobs, _) in &lines[0].2 {
        svg += &render_text(x(jobs), 276.0, "text-anchor='middle'", &jobs.to_string());
    }
    svg += &render_text(260.0, 294.0, "text-anchor='middle'", "jobs on the node");
    for (index, (label, colour, points)) in lines.iter().enumerate() {
        let path: Vec<_> =
            points.iter().map(|&(jobs, ms)| format!("{:.0},{:.0}", x(jobs), y(ms))).collect();
        svg += &format!(
            "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>\n",
            path.join(" ")
        );
        svg += &render_text(475.0, 40.0 + 20.0 * index as f64, &format!("fill='{colour}'"), label);
    }
    svg + "</svg>\n"
}
