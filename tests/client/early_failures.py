"""A pytest plug-in for scripts/gpu-check. pytest prints failures at its end, which a hang never reaches."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n---- {report.nodeid} failed in {report.when}\n{report.longreprtext}", flush=True)
        for title, text in report.sections:
            print(f"---- {title}\n{text}", flush=True)
