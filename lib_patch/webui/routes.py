"""Serve GET /fastnorm/v1/status and the panel's routes, behind the host's logins."""

from secrets import compare_digest
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPBasic, HTTPBasicCredentials

from . import status
from .panel.routes import Panel
from .session import Session

_BASIC = Depends(HTTPBasic(auto_error=False))  # A1111's FastAPI predates Annotated


def add_to(app: FastAPI, session: Session, *, has_ui: bool) -> None:
    """Add FastNorm's routes to the host's app.

    With --api-auth or --gradio-auth, the status route takes either flag's password as HTTP Basic, or a browser that has
    logged in. The panel is open to whoever can open the UI.
    """
    for_the_ui, for_the_api = session.host.accounts()
    accounts = for_the_ui + for_the_api

    def check_login(request: Request, basic: HTTPBasicCredentials | None = _BASIC) -> None:
        offered = f"{basic.username}:{basic.password}".encode() if basic else None
        if offered and any(compare_digest(offered, account.encode()) for account in accounts):
            return
        if not _gradio_user(app, request):
            raise HTTPException(401, "Incorrect username or password", {"WWW-Authenticate": "Basic"})

    def check_browser(request: Request) -> None:
        if for_the_ui and not _gradio_user(app, request):
            raise HTTPException(401, "Not logged in")

    guards = [Depends(check_login)] if accounts else []

    def report() -> dict[str, Any]:
        return status.report(session)

    app.add_api_route("/fastnorm/v1/status", report, methods=["GET"], dependencies=guards, response_model=None)
    if has_ui:
        app.include_router(Panel(session).router, dependencies=[Depends(check_browser)])


def _gradio_user(app: FastAPI, request: Request) -> Any:
    """Return the logged-in user, if any, by asking gradio's own route.

    The name of gradio's cookie differs between versions, and --nowebui has no such route.
    """
    routes: Any = app.routes
    return next((route.endpoint(request) for route in routes if getattr(route, "path", None) == "/user"), None)
