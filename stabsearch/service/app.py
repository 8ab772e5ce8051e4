"""The web application: the API and the page, behind the gate."""

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles

import stabsearch
from stabsearch.report.page import STYLE
from stabsearch.service import page_routes, routes
from stabsearch.service.context import Service
from stabsearch.service.gate import Gate, refused
from stabsearch.service.models import Problem, Refusal
from stabsearch.service.scheduler import Scheduler

_STATIC = Path(__file__).with_name("static")


def make_app(service: Service, scheduler: Scheduler, token: str) -> Gate:
    # FastAPI's own documentation pages load their scripts from outside.
    app = FastAPI(title="stabsearch", version=stabsearch.__version__, docs_url=None, redoc_url=None)
    app.state.service = service
    app.include_router(routes.router)
    app.include_router(page_routes.router)

    @app.get("/static/report.css", include_in_schema=False)
    async def report_style() -> Response:
        return Response(STYLE, media_type="text/css")

    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_STATIC / "index.html")

    @app.get("/health", responses={503: {"model": Problem}})
    async def health() -> dict[str, str]:
        """Whether the queue advances. It needs no token."""
        if scheduler.trouble:
            raise Refusal(503, "The queue cannot advance. See the server's output.")
        return {"status": "ok"}

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return refused(refusal)

    @app.exception_handler(RequestValidationError)
    async def refuse_malformed(request: Request, error: RequestValidationError) -> Response:
        problems = [
            "The body must be a JSON object, sent with `Content-Type: application/json`."
            if problem["type"] == "json_invalid" or len(problem["loc"]) == 1
            else f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}."
            for problem in error.errors()[:5]
        ]
        return refused(Refusal(422, " ".join(problems)))

    return Gate(app, token, service.limits.body_bytes)
